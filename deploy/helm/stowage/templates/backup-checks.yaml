{{- /* These never quote the repository, which may hold a password. The schema's errors would. */}}
{{- $given := .Values.backup | default dict }}
{{- with $backup := include "stowage.backup" . | fromYaml }}
  {{- if .folder }}
    {{- $system := list "/" "/bin" "/dev" "/etc" "/lib" "/proc" "/run" "/sbin" "/sys" "/tmp" "/usr" "/var" "/var/lib" }}
    {{- if has (dir .folder) $system }}
      {{- fail "backup.repository must be a folder inside a filesystem that every node has mounted, such as /mnt/nas/backups" }}
    {{- end }}
    {{- range $name, $backend := include "stowage.backends" $ | fromYaml }}
      {{- if and .pool (hasPrefix (print (clean (.pool | default "")) "/") (print $backup.folder "/")) }}
        {{- fail (printf "backup.repository lies in %s.pool, and would be lost with it; choose another folder" $name) }}
      {{- end }}
    {{- end }}
  {{- else if contains "@" .repository }}
    {{- fail "backup.repository has a login in it, which all who can read pods would see; put it in the Secret backup.existingSecret, as RESTIC_REST_USERNAME and RESTIC_REST_PASSWORD, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY" }}
  {{- else }}
    {{- $host := `([-.\w]+|\[[:.0-9a-fA-F]+\])(:[0-9]{1,5})?` }}
    {{- $forms := printf `^(s3:(https?://|//)?%s/+[-\w][-.\w]*|rest:https?://%s)(/[^?#\s]*)?$` $host $host }}
    {{- if not (regexMatch $forms .repository) }}
      {{- fail "backup.repository has a bad value; write s3:https://HOST/BUCKET/PREFIX, rest:https://HOST/PATH or a folder's absolute path" }}
    {{- end }}
  {{- end }}

  {{- /* `helm template` sees no cluster, and a parent chart may bring the Secrets itself. */}}
  {{- if and (not (contains "/charts/" $.Template.Name)) (lookup "v1" "Namespace" "" "kube-system") }}
    {{- $needed := list (list .existingSecret "RESTIC_PASSWORD") }}
    {{- if hasPrefix "s3:" .repository }}
      {{- $needed = concat $needed (list (list .existingSecret "AWS_ACCESS_KEY_ID") (list .existingSecret "AWS_SECRET_ACCESS_KEY")) }}
    {{- end }}
    {{- with .caSecret }}
      {{- $needed = append $needed (list . "ca.crt") }}
    {{- end }}
    {{- range $needed }}
      {{- if not (dig "data" (last .) "" (lookup "v1" "Secret" $.Release.Namespace (first .))) }}
        {{- $fix := printf "kubectl --namespace %s create secret generic %s --from-env-file=FILE" $.Release.Namespace (first .) }}
        {{- $fix = ternary (replace "env-file=" "file=ca.crt=" $fix) $fix (eq (last .) "ca.crt") }}
        {{- fail (printf "backups need the key %s in the Secret %s; add it, or make the Secret with `%s`" (last .) (first .) $fix) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- else }}
  {{- if or $given.schedule $given.keep $given.caSecret $given.existingSecret }}
    {{- fail "backup.repository is empty, so no backups would be made; set it, or unset the other backup values" }}
  {{- end }}
{{- end }}
