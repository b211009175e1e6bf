{{/* Gives the controller the ClusterRole and the Role of one name. Takes (list $ NAME ROLE_NAMESPACE). */}}
{{- define "stowage.bindings" }}
{{- $root := first . }}
{{- $name := index . 1 }}
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if eq $kind "Role" }}
  namespace: {{ last $ | quote }}
  {{- end }}
  labels: {{- include "stowage.labels" (list $root "controller") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "stowage.name" $root }}-controller, namespace: {{ $root.Release.Namespace | quote }}}
{{- end }}
{{- end }}
