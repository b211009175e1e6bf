{{- if not .Values.existingSecret }}
---
{{ include "stowage.tokenSecret" (list . (include "stowage.peerTokenName" .) "peers") }}
{{- end }}

{{- /* An earlier chart made this Secret, and Helm would delete it if it were left out. */}}
{{- $name := print (include "stowage.name" .) "-peers" }}
{{- $installed := and (eq $name (include "stowage.peerSecretName" .)) (lookup "v1" "Secret" .Release.Namespace $name) }}
{{- $isOwn := eq "peers" (dig "metadata" "labels" "app.kubernetes.io/component" "" ($installed | default dict)) }}
{{- if and $isOwn (eq .Release.Name (dig "metadata" "annotations" "meta.helm.sh/release-name" "" ($installed | default dict))) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" (list . "peers") | nindent 4 }}
data: {{- toYaml $installed.data | nindent 2 }}
{{- end }}
