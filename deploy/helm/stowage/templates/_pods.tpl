{{/* A pod template's metadata. Takes (list $ COMPONENT VALUES), where VALUES is `node` or `controller`. */}}
{{- define "stowage.podMetadata" -}}
{{- $values := last . -}}
labels:
  {{- merge (include "stowage.labels" (initial .) | fromYaml) (default dict $values.podLabels) | toYaml | nindent 2 }}
{{- with $values.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Where a pod runs. Takes (list $ NODE_SELECTOR VALUES). */}}
{{- define "stowage.placement" -}}
{{- $values := last . -}}
nodeSelector: {{- merge (dict "kubernetes.io/os" "linux") (index . 1 | default dict) | toYaml | nindent 2 }}
{{- range $field, $value := pick $values "affinity" "priorityClassName" "tolerations" }}
{{- if $value }}
{{ dict $field $value | toYaml }}
{{- end }}
{{- end }}
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
enableServiceLinks: false
{{- end }}

{{- define "stowage.image" -}}
image: {{ print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion | toJson | trimAll "\"") | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The arguments that node and controller have in common. Takes (list $ BACKEND). */}}
{{- define "stowage.arguments" -}}
{{- $values := (first .).Values -}}
- serve
- --kubernetes
- --driver-name={{ (last .).driverName }}
{{- if (last .).peers }}
- --peer-secret-file=/etc/stowage/peers/secret
{{- end }}
{{- if eq (last .).name "linstor" }}
- {{ print "--linstor-property-namespace=" (last .).propertyNamespace | quote }}
- --linstor-label-by-storage-pool={{ (last .).labelByStoragePool }}
{{- end }}
- --log-level={{ $values.logLevel }}
{{- if eq ($values.logFormat | default "text") "json" }}
- --log-format=json
{{- end }}
{{- end }}

{{/* A container's probes. Takes the port. */}}
{{- define "stowage.health" -}}
livenessProbe:
  httpGet: {path: /healthz, port: {{ . }}}
  periodSeconds: 20
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: {{ . }}}
  periodSeconds: 5
  timeoutSeconds: 5
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "stowage.peerSecretVolume" -}}
- name: peers
  secret:
    secretName: {{ include "stowage.peerSecretName" . | quote }}
    defaultMode: 288 # 0440
    items:
      - key: {{ ternary .Values.existingSecretKey "secret" (not (empty .Values.existingSecret)) | quote }}
        path: secret
{{- end }}
