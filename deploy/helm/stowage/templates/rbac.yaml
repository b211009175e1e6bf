{{- $name := print (include "stowage.name" .) "-controller" }}
{{- $labels := include "stowage.labels" (list . "controller") }}
# Bound to no role, and its token is not mounted. It is there for admission policies to name.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "stowage.name" . }}-node
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" (list . "node") | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # To see who uses a claim.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  {{- if include "stowage.hasPools" . }}
  # For --claim.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create]
  {{- end }}
  {{- if .Values.local.enabled }}
  # To restart the pods of a volume that moves.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  {{- end }}
  {{- if include "stowage.backup" . }}
  # To make claims again from their backups, in a cluster that has lost them.
  - apiGroups: [""]
    resources: [namespaces, persistentvolumeclaims]
    verbs: [create]
  {{- if .Values.local.enabled }}
  # To end the pods of a node that is recovered. A disruption budget would hold up their eviction for ever.
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
  {{- end }}
  {{- end }}
  {{- if .Values.controller.readSecrets }}
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
  {{- end }}
  - apiGroups: [""]
    resources: [events]
    verbs: [get, create, patch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, csidrivers]
    verbs: [list, watch]
  {{- if include "stowage.attaches" . }}
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [get, list, watch, patch]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments/status]
    verbs: [patch]
  {{- end }}
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [get, patch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotclasses]
    verbs: [get, list, watch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents]
    verbs: [get, list, watch, patch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents/status, volumesnapshots/status]
    verbs: [patch]
  {{- /* A rule with no names would cover every class. */}}
  {{- with include "stowage.classNames" (list . "storageClasses") | fromYamlArray }}
  # To make one of its own classes the default while there is no other.
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    resourceNames: {{ toJson . }}
    verbs: [patch]
  {{- end }}
  {{- with include "stowage.classNames" (list . "snapshotClasses") | fromYamlArray }}
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotclasses]
    resourceNames: {{ toJson . }}
    verbs: [patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
rules:
  # A record of each volume that is being made or moved.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, create, delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csistoragecapacities]
    verbs: [list, watch, create, patch, delete]
{{- include "stowage.bindings" (list . $name .Release.Namespace) }}
