{{- if and (include "stowage.hasPeers" .) (not .Values.existingSecret) }}
{{- $name := include "stowage.peerSecretName" . }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace $name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" (list . "peers") | nindent 4 }}
data:
  secret: {{ dig "data" "secret" "" $installed | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
