{{/* How the controller and the nodes reach the backup repository. All of these are empty while backups are off. */}}

{{/*
The backup values as YAML, with `folder` for a repository that is one. The defaults are here because
`helm upgrade --reuse-values` leaves out the values that the installed chart did not have.
*/}}
{{- define "stowage.backup" -}}
{{- $given := .Values.backup | default dict }}
{{- with $given.repository | default "" | trim }}
  {{- $path := trimPrefix "local:" . }}
  {{- $derived := dict "repository" . "folder" (ternary (clean $path) "" (hasPrefix "/" $path)) }}
  {{- /* The memory is for all the workers that may run at once; see docs/performance.md. */}}
  {{- $defaults := dict "existingSecret" "stowage-backup" "memory" "256Mi" }}
  {{- merge $derived (deepCopy $given) $defaults | toYaml }}
{{- end }}
{{- end }}

{{/* Takes (list $ ROLE). Only the controller reads the policy, so a change to it restarts no node. */}}
{{- define "stowage.backupEnv" -}}
{{- with $backup := include "stowage.backup" (first .) | fromYaml -}}
- name: STOWAGE_BACKUP_REPOSITORY
  value: {{ .folder | default .repository | quote }}
- name: STOWAGE_BACKUP_PASSWORD_FILE
  value: /etc/stowage/backup/RESTIC_PASSWORD
{{- range $name, $value := dict "STOWAGE_BACKUP_SCHEDULE" .schedule "STOWAGE_BACKUP_KEEP" .keep }}
{{- if and $value (eq (last $) "controller") }}
- name: {{ $name }}
  value: {{ toString $value | quote }}
{{- end }}
{{- end }}
{{- if .caSecret }}
- name: RESTIC_CACERT
  value: /etc/stowage/backup/ca.crt
{{- end }}
{{- /* By name, since envFrom would put the password, and any other key, into the environment. */}}
{{- $names := list }}
{{- if hasPrefix "s3:" .repository }}
  {{- $names = list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" "AWS_SESSION_TOKEN" "AWS_DEFAULT_REGION" "AWS_REGION" }}
{{- else if hasPrefix "rest:" .repository }}
  {{- $names = list "RESTIC_REST_USERNAME" "RESTIC_REST_PASSWORD" }}
{{- end }}
{{- range $names }}
- name: {{ . }}
  valueFrom: {secretKeyRef: {name: {{ quote $backup.existingSecret }}, key: {{ . }}, optional: true}}
{{- end }}
{{- end }}
{{- end }}

{{/*
Only the controller makes a repository, so it insists on the folder, which is missing while its share is not mounted.
A node must start regardless. It takes the folder above, or Kubernetes would make the missing one on the node's own disk.
Takes (list $ ROLE), as do the next two.
*/}}
{{- define "stowage.backupHostPath" -}}
{{- with (include "stowage.backup" (first .) | fromYaml).folder }}
{{- ternary (dict "path" . "type" "Directory") (dict "path" (dir .) "type" "DirectoryOrCreate") (eq (last $) "controller") | toYaml }}
{{- end }}
{{- end }}

{{- define "stowage.backupMounts" -}}
{{- if include "stowage.backup" (first .) -}}
- {name: backup, mountPath: /etc/stowage/backup, readOnly: true}
{{- with include "stowage.backupHostPath" . | fromYaml }}
- {name: backup-folder, mountPath: {{ quote .path }}, mountPropagation: HostToContainer}
{{- end }}
{{- end }}
{{- end }}

{{/* The Secrets are optional, so that losing one fails the backups, with an alert, and keeps no volume from being mounted. */}}
{{- define "stowage.backupVolumes" -}}
{{- with include "stowage.backup" (first .) | fromYaml -}}
- name: backup
  projected:
    defaultMode: 288 # 0440
    sources:
      - secret: {name: {{ quote .existingSecret }}, optional: true, items: [{key: RESTIC_PASSWORD, path: RESTIC_PASSWORD}]}
      {{- with .caSecret }}
      - secret: {name: {{ quote . }}, optional: true, items: [{key: ca.crt, path: ca.crt}]}
      {{- end }}
{{- with include "stowage.backupHostPath" $ }}
- name: backup-folder
  hostPath: {{- nindent 4 . }}
{{- end }}
{{- end }}
{{- end }}

{{/* A container's resources, with a backup worker's memory on top of its request and limit. Takes (list $ RESOURCES). */}}
{{- define "stowage.resources" -}}
{{- $resources := deepCopy (last . | default dict) }}
{{- with include "stowage.backup" (first .) | fromYaml }}
  {{- $more := include "stowage.bytes" .memory }}
  {{- range $amounts := pick $resources "requests" "limits" }}
    {{- with ($amounts | default dict).memory }}
      {{- $sum := divf (addf (include "stowage.bytes" .) $more) 1048576 | ceil | int64 }}
      {{- $_ := set $amounts "memory" (printf "%dMi" $sum) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toYaml $resources }}
{{- end }}

{{/* Takes a quantity of memory, such as 64Mi. */}}
{{- define "stowage.bytes" -}}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $number := regexFind "^[0-9.]+(e\\+?[0-9]+)?" (toString .) }}
{{- $unit := trimPrefix $number (toString .) }}
{{- if not (and $number (hasKey $units $unit)) }}
  {{- fail (printf "%v is no amount of memory; write one such as 512Mi" .) }}
{{- end }}
{{- mulf $number (get $units $unit) }}
{{- end }}
