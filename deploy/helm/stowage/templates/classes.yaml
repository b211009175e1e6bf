{{- range $backend := include "stowage.backends" . | fromYaml }}
{{- $classes := include "stowage.classes" (list $ $backend "storageClasses") | fromYaml }}
{{- range $name, $class := $classes }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  {{- include "stowage.classMetadata" (list $ $backend $classes $name "storageclass.kubernetes.io/is-default-class") | nindent 2 }}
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

{{- if $.Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1/VolumeSnapshotClass" }}
{{- $classes := include "stowage.classes" (list $ $backend "snapshotClasses") | fromYaml }}
{{- range $name, $class := $classes }}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  {{- include "stowage.classMetadata" (list $ $backend $classes $name "snapshot.storage.kubernetes.io/is-default-class") | nindent 2 }}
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
