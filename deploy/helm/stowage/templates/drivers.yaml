{{- range include "stowage.backends" . | fromYaml }}
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ .driverName | quote }}
  labels: {{- include "stowage.labels" (list $ .name) | nindent 4 }}
spec:
  attachRequired: {{ not .pooled }}
  podInfoOnMount: false
  # The default would skip directory volumes, which have no filesystem type.
  fsGroupPolicy: File
  {{- /* A directory is a bind mount, which takes no context. Before 1.27 the API server drops or refuses the field. */}}
  {{- if and (not .pooled) (semverCompare ">=1.27.0-0" $.Capabilities.KubeVersion.Version) }}
  seLinuxMount: true
  {{- end }}
  storageCapacity: {{ .capacity }}
  volumeLifecycleModes: [Persistent]
{{- end }}
