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
- --peer-secret-file=/etc/stowage/peers/secret
{{- if eq (last .).name "linstor" }}
- {{ print "--linstor-property-namespace=" (last .).propertyNamespace | quote }}
{{- if kindIs "bool" (last .).labelByStoragePool }}
- --linstor-label-by-storage-pool={{ (last .).labelByStoragePool }}
{{- end }}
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

{{/*
`node` with the affinity of a backend's pods. Hetzner's dedicated (Robot) servers cannot attach volumes, and its cloud
controller gives them one of these labels. Terms are alternatives, so each of the user's gets the rule. Takes (list $ BACKEND).
*/}}
{{- define "stowage.nodeValues" -}}
{{- $values := deepCopy (first .).Values.node }}
{{- if eq (last .).name "hcloud" }}
  {{- $rules := list
    (dict "key" "instance.hetzner.cloud/is-root-server" "operator" "NotIn" "values" (list "true"))
    (dict "key" "instance.hetzner.cloud/provided-by" "operator" "NotIn" "values" (list "robot")) }}
  {{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
  {{- $terms := dig "affinity" "nodeAffinity" $required "nodeSelectorTerms" list $values | default (list dict) }}
  {{- range $terms }}
    {{- $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $rules) }}
  {{- end }}
  {{- $_ := mergeOverwrite $values (dict "affinity" (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms)))) }}
{{- end }}
{{- toYaml $values }}
{{- end }}
