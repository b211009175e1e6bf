{{/* What a node's container needs for its extra pools and its encryption key. Each takes (list $ BACKEND). */}}

{{- define "stowage.keySecret" -}}
{{- if (last .).pooled }}{{ ((first .).Values.encryption | default dict).existingSecret }}{{ end }}
{{- end }}

{{/* The host's folders, by the name of their volume. */}}
{{- define "stowage.poolFolders" -}}
{{- $folders := dict }}
{{- range $name, $place := (last .).extraPools }}
  {{- if hasPrefix "lvm:" (toString $place) }}
    {{- /* So that stowage and the host's own LVM commands wait for each other. */}}
    {{- $_ := set $folders "lvm-locks" "/run/lock/lvm" }}
  {{- else if $place }}
    {{- $_ := set $folders (print "pool-" (sha256sum $name | trunc 8)) (clean $place) }}
  {{- end }}
{{- end }}
{{- toYaml $folders }}
{{- end }}

{{- define "stowage.poolsEnv" -}}
{{- $pools := list }}
{{- range $name, $place := (last .).extraPools }}
  {{- with $place }}{{ $pools = append $pools (print $name "=" .) }}{{ end }}
{{- end }}
{{- with $pools }}
- name: STOWAGE_EXTRA_POOL
  value: {{ join "," . | quote }}
{{- end }}
{{- if include "stowage.keySecret" . }}
- name: STOWAGE_ENCRYPTION_KEY_FILE
  value: /etc/stowage/encryption/key
{{- end }}
{{- end }}

{{- define "stowage.poolsMounts" -}}
{{- range $name, $path := include "stowage.poolFolders" . | fromYaml }}
- {name: {{ $name }}, mountPath: {{ quote $path }}, mountPropagation: HostToContainer}
{{- end }}
{{- if include "stowage.keySecret" . }}
- {name: encryption, mountPath: /etc/stowage/encryption, readOnly: true}
{{- end }}
{{- end }}

{{- define "stowage.poolsVolumes" -}}
{{- range $name, $path := include "stowage.poolFolders" . | fromYaml }}
- name: {{ $name }}
  hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
{{- end }}
{{- with include "stowage.keySecret" . }}
# Without it, the node still serves the volumes that are not encrypted.
- name: encryption
  secret:
    secretName: {{ quote . }}
    optional: true
    defaultMode: 256 # 0400
    items: [{key: encryption-passphrase, path: key}]
{{- end }}
{{- end }}
