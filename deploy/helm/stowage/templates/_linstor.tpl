{{/* How the controller and the nodes reach LINSTOR. Each of these takes the backend. */}}

{{/* The keys of Secrets that become files, by the variable that names the file. */}}
{{- define "stowage.linstorFiles" -}}
{{- with .caSecret }}
LS_ROOT_CA_FILE: {secret: {{ quote . }}, key: ca.crt}
{{- end }}
{{- with .clientSecret }}
LS_USER_CERTIFICATE_FILE: {secret: {{ quote . }}, key: tls.crt}
LS_USER_KEY_FILE: {secret: {{ quote . }}, key: tls.key}
{{- end }}
{{- with and (eq .name "linstor") .tokenSecret }}
LS_BEARER_TOKEN_FILE: {secret: {{ quote . }}, key: token}
{{- end }}
{{- end }}

{{- define "stowage.linstorEnv" -}}
- name: LS_CONTROLLERS
  value: {{ join "," .controllers | quote }}
{{- with .loginSecret }}
- name: LS_USERNAME
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: username}}
- name: LS_PASSWORD
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: password}}
{{- end }}
{{- range $variable, $file := include "stowage.linstorFiles" . | fromYaml }}
- name: {{ $variable }}
  value: /etc/stowage/linstor/{{ $file.key }}
{{- end }}
{{- end }}

{{/* Empty for a backend with no such files, as is the next. */}}
{{- define "stowage.linstorMount" -}}
{{- if include "stowage.linstorFiles" . -}}
- {name: linstor, mountPath: /etc/stowage/linstor, readOnly: true}
{{- end }}
{{- end }}

{{- define "stowage.linstorVolume" -}}
{{- with include "stowage.linstorFiles" . | fromYaml -}}
- name: linstor
  projected:
    defaultMode: 288 # 0440
    sources:
      {{- range . }}
      - secret: {name: {{ quote .secret }}, items: [{key: {{ .key }}, path: {{ .key }}}]}
      {{- end }}
{{- end }}
{{- end }}
