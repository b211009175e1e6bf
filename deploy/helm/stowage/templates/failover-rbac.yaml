{{- if include "stowage.failsOver" . }}
{{- $name := print (include "stowage.name" .) "-failover" }}
{{- $labels := include "stowage.labels" (list . "controller") }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
rules:
  # To taint a lost node.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
  # Kubernetes detaches no volume that a node's status shows in use.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, delete]
  # To restart the pods whose I/O DRBD fails.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [delete]
---
# The kubelets' heartbeats.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: kube-node-lease
  labels: {{- $labels | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch]
{{- include "stowage.bindings" (list . $name "kube-node-lease") }}
{{- end }}
