{{- if not .Values.controller.existingSecret }}
{{ include "stowage.tokenSecret" (list . (include "stowage.controllerSecretName" .) "controller") }}
{{- end }}
