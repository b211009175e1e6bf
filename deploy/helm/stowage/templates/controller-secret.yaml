{{- if and (include "stowage.hasPeers" .) (not .Values.controller.existingSecret) }}
{{- $name := include "stowage.controllerSecretName" . }}
{{- $labels := include "stowage.labels" (list . "controller") }}
# The cluster fills a Secret of this type with a signed token and keeps it, so rendering again changes nothing. The
# token serves as the controller's secret. Its account is bound to no role, and must stay so.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
  annotations:
    kubernetes.io/service-account.name: {{ $name }}
{{- end }}
