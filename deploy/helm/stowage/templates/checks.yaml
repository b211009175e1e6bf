{{- /* Refuses the mistakes that values.schema.json cannot put into words. */}}
{{- $backends := include "stowage.backends" . | fromYaml }}
{{- if not $backends }}
  {{- fail "no backend is enabled; set local.enabled, or another backend's, to true" }}
{{- end }}
{{- if and .Values.shared.enabled (not .Values.shared.pool) }}
  {{- fail "shared.pool is empty; set it to a folder on the filesystem that every node has mounted" }}
{{- end }}
{{- with $backends.linstor }}
  {{- if not (join "" .controllers | trim) }}
    {{- fail "linstor.controllers is empty; set it to the URL of LINSTOR's controller, such as http://linstor:3370" }}
  {{- end }}
  {{- if contains "@" (join "" .controllers) }}
    {{- fail "linstor.controllers has a login in it, which all who can read pods would see; use linstor.loginSecret" }}
  {{- end }}
  {{- if and .loginSecret .tokenSecret }}
    {{- fail "linstor.loginSecret and linstor.tokenSecret are both set, but a request carries only one; unset the other" }}
  {{- end }}
{{- end }}
{{- if and (.Values.failover | default dict).enabled (not (include "stowage.failsOver" .)) }}
  {{- fail "failover.enabled is true, but only linstor and hcloud can prove that a lost node has stopped writing; enable one, or unset it" }}
{{- end }}
{{- if has (include "stowage.controllerSecretName" .) (list (include "stowage.peerSecretName" .) (include "stowage.peerTokenName" .)) }}
  {{- fail "controller.existingSecret names the peer Secret, which every node can read; give the controller its own" }}
{{- end }}
{{- $owners := dict }}
{{- range $name, $backend := $backends }}
  {{- $claims := list (print "the driverName " $backend.driverName) }}
  {{- with $backend.pool }}
    {{- $claims = append $claims (print "the pool " (clean .)) }}
  {{- end }}
  {{- range $kind := list "storageClasses" "snapshotClasses" }}
    {{- range $class, $settings := index $backend $kind }}
      {{- if kindIs "map" $settings }}
        {{- $claims = append $claims (print $class " in " $kind) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- range $claims }}
    {{- if hasKey $owners . }}
      {{- fail (printf "%s and %s both have %s; give each its own" (get $owners .) $name .) }}
    {{- end }}
    {{- $_ := set $owners . $name }}
  {{- end }}
{{- end }}
