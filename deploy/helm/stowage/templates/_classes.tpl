{{/* The classes of one kind that are made, by name, as YAML. Takes (list $ BACKEND storageClasses|snapshotClasses). */}}
{{- define "stowage.classes" -}}
{{- $made := dict }}
{{- range $name, $class := index (index . 1) (last .) }}
  {{- if kindIs "map" $class }}
    {{- $isBackup := and (eq (last $) "snapshotClasses") (eq "true" (dig "parameters" "backup" "" $class | toString | lower)) }}
    {{- if or (not $isBackup) (include "stowage.backup" (first $)) }}
      {{- $_ := set $made $name $class }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toYaml $made }}
{{- end }}

{{/*
A class's metadata. Takes (list $ BACKEND CLASSES NAME DEFAULT_ANNOTATION).

Whether a cluster has another default cannot be known here, and may change. So a class whose `default` is unset only
gets a rank, and the controller marks it while no other class is marked: see src/kubernetes/controller/defaults.rs.
*/}}
{{- define "stowage.classMetadata" -}}
{{- $backend := index . 1 }}
{{- $classes := index . 2 }}
{{- $name := index . 3 }}
{{- $class := get $classes $name }}
{{- $annotations := deepCopy ($class.annotations | default dict) }}
{{- if kindIs "bool" $class.default }}
  {{- $_ := unset $annotations (last .) }}
{{- end }}
{{- if or $class.default (eq (get $annotations (last .)) "true") }}
  {{- $_ := set $annotations (last .) "true" }}
  {{- $_ := set $annotations "stowage.csi/default-rank" "always" }}
{{- else if and (kindIs "invalid" $class.default) (or (has $name $backend.stock) (eq (len $classes) 1)) }}
  {{- $_ := set $annotations "stowage.csi/default-rank" (toString $backend.rank) }}
{{- end -}}
name: {{ quote $name }}
labels:
  {{- merge (include "stowage.labels" (list (first .) $backend.name) | fromYaml) ($class.labels | default dict) | toYaml | nindent 2 }}
{{- with $annotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The names of the release's classes of one kind, as a YAML list. Takes (list $ storageClasses|snapshotClasses). */}}
{{- define "stowage.classNames" -}}
{{- $names := list }}
{{- range include "stowage.backends" (first .) | fromYaml }}
  {{- $names = concat $names (include "stowage.classes" (list (first $) . (last $)) | fromYaml | keys) }}
{{- end }}
{{- sortAlpha $names | toYaml }}
{{- end }}
