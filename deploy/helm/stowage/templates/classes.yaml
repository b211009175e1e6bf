{{- range $backend := include "stowage.backends" . | fromYaml }}
{{- range $name, $class := $backend.storageClasses }}
{{- if kindIs "map" $class }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ quote $name }}
  labels: {{- include "stowage.labels" (list $ $backend.name) | nindent 4 }}
  {{- if $class.default }}
  annotations:
    storageclass.kubernetes.io/is-default-class: "true"
  {{- end }}
provisioner: {{ quote $backend.driverName }}
reclaimPolicy: {{ $class.reclaimPolicy | default "Delete" }}
volumeBindingMode: {{ $class.volumeBindingMode | default $backend.binding }}
allowVolumeExpansion: {{ dig "allowVolumeExpansion" true $class }}
{{- with $class.parameters }}
parameters:
  {{- range $key, $value := . }}
  {{- /* By way of JSON, or a large uid would come out as 1e+06. */}}
  {{ quote $key }}: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
  {{- end }}
{{- end }}
{{- range $field, $value := pick $class "allowedTopologies" "mountOptions" }}
{{- if $value }}
{{ dict $field $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- if $.Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1/VolumeSnapshotClass" }}
{{- range $name, $class := $backend.snapshotClasses }}
{{- $isBackup := eq "true" (dig "parameters" "backup" "" ($class | default dict) | toString | lower) }}
{{- if and (kindIs "map" $class) (or (not $isBackup) (include "stowage.backup" $)) }}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: {{ quote $name }}
  labels: {{- include "stowage.labels" (list $ $backend.name) | nindent 4 }}
  {{- if $class.default }}
  annotations:
    snapshot.storage.kubernetes.io/is-default-class: "true"
  {{- end }}
driver: {{ quote $backend.driverName }}
deletionPolicy: {{ $class.deletionPolicy | default "Delete" }}
{{- with $class.parameters }}
parameters:
  {{- range $key, $value := . }}
  {{ quote $key }}: {{ toString $value | quote }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
