{{/*
What the templates must know of each backend. Its values are under the same name.
  health:   the port of its container in the controller's pod
  capacity: whether the scheduler is to weigh each node's free space
  binding:  the volumeBindingMode of a class that names none
*/}}
{{- define "stowage.traits" -}}
local: {health: 9808, capacity: true, binding: WaitForFirstConsumer}
shared: {health: 9809, capacity: false, binding: Immediate}
{{- end }}

{{/* The enabled backends by name, as YAML: each one's values and traits, and its `name`. */}}
{{- define "stowage.backends" -}}
{{- $enabled := dict }}
{{- range $name, $traits := include "stowage.traits" . | fromYaml }}
  {{- $values := index $.Values $name }}
  {{- if $values.enabled }}
    {{- $_ := set $enabled $name (merge (dict "name" $name) $traits (deepCopy $values)) }}
  {{- end }}
{{- end }}
{{- toYaml $enabled }}
{{- end }}
