{{/*
What the templates must know of each backend. Its values are under the same name.
  health:   the port of its container in the controller's pod
  capacity: whether the scheduler is to weigh each node's free space
  binding:  the volumeBindingMode of a class that names none
  pooled:   whether its volumes lie in a pool, which the controller reaches through its peers; if not, they are attached
*/}}
{{- define "stowage.traits" -}}
local: {health: 9808, capacity: true, binding: WaitForFirstConsumer, pooled: true}
shared: {health: 9809, capacity: false, binding: Immediate, pooled: true}
hcloud: {health: 9811, capacity: false, binding: WaitForFirstConsumer, pooled: false}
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

{{/* Not empty if a backend with a pool is enabled. */}}
{{- define "stowage.hasPools" -}}
{{- range include "stowage.backends" . | fromYaml }}{{ if .pooled }}yes{{ end }}{{ end }}
{{- end }}

{{/* Not empty if a backend that attaches is enabled. */}}
{{- define "stowage.attaches" -}}
{{- range include "stowage.backends" . | fromYaml }}{{ if not .pooled }}yes{{ end }}{{ end }}
{{- end }}

{{/* The variables that only this backend's containers get. Takes (list BACKEND ROLE). */}}
{{- define "stowage.backendEnv" -}}
{{- $backend := first . }}
{{- $env := list (dict "name" "STOWAGE_BACKEND" "value" $backend.name) }}
{{- if and (eq $backend.name "hcloud") (eq (last .) "controller") }}
  {{- $token := dict "secretKeyRef" (dict "name" $backend.tokenSecret "key" $backend.tokenSecretKey) }}
  {{- $env = append $env (dict "name" "HCLOUD_TOKEN" "valueFrom" $token) }}
  {{- $env = append $env (dict "name" "KUBE_NODE_NAME" "valueFrom" (dict "fieldRef" (dict "fieldPath" "spec.nodeName"))) }}
{{- end }}
{{- range $name, $value := $backend.env }}
  {{- $env = append $env (dict "name" $name "value" (ternary $value (toJson $value) (kindIs "string" $value))) }}
{{- end }}
{{- toYaml $env }}
{{- end }}
