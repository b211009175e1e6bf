{{/*
What the templates must know of each backend. Its values are under the same name.
  health:   the port of its container in the controller's pod
  capacity: whether the scheduler is to weigh each node's free space
  binding:  the volumeBindingMode of a class that names none
  pooled:   whether its volumes lie in a pool, which the controller reaches through its peers; if not, they are attached
  failover: whether it frees the pods of a lost node. Only a backend that attaches can, and failover.enabled overrides it.
  rank:     whose class becomes the default first. `local` is on unless turned off, so a disk backend beside it is the choice.
  stock:    the classes in values.yaml that are meant for claims and snapshots that name none
*/}}
{{- define "stowage.traits" -}}
local: {health: 9808, capacity: true, binding: WaitForFirstConsumer, pooled: true,
  rank: 3, stock: [stowage-local]}
shared: {health: 9809, capacity: false, binding: Immediate, pooled: true,
  rank: 4, stock: [stowage-shared]}
hcloud: {health: 9811, capacity: false, binding: WaitForFirstConsumer, pooled: false, failover: false,
  rank: 1, stock: [hcloud-volumes, stowage-hcloud-backup]}
linstor: {health: 9812, capacity: true, binding: WaitForFirstConsumer, pooled: false, failover: true,
  rank: 2, stock: [stowage-linstor]}
{{- end }}

{{/* The enabled backends by name, as YAML: each one's values and traits, and its `name`. */}}
{{- define "stowage.backends" -}}
{{- $enabled := dict }}
{{- /* `helm upgrade --reuse-values` leaves out the values that the installed chart did not have. */}}
{{- $failover := (.Values.failover | default dict).enabled }}
{{- range $name, $traits := include "stowage.traits" . | fromYaml }}
  {{- $values := index $.Values $name | default dict }}
  {{- if and (not $traits.pooled) (kindIs "bool" $failover) }}
    {{- $_ := set $traits "failover" $failover }}
  {{- end }}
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

{{/* Not empty if failover is on for a backend. */}}
{{- define "stowage.failsOver" -}}
{{- range include "stowage.backends" . | fromYaml }}{{ if .failover }}yes{{ end }}{{ end }}
{{- end }}

{{- define "stowage.controllerReplicas" -}}
{{- $given := .Values.controller.replicas }}
{{- if not (kindIs "invalid" $given) }}{{ $given }}{{ else if include "stowage.failsOver" . }}2{{ else }}1{{ end }}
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
{{- if eq $backend.name "linstor" }}
  {{- $env = concat $env (include "stowage.linstorEnv" $backend | fromYamlArray) }}
{{- end }}
{{- range $name, $value := $backend.env }}
  {{- $env = append $env (dict "name" $name "value" (ternary $value (toJson $value) (kindIs "string" $value))) }}
{{- end }}
{{- toYaml $env }}
{{- end }}
