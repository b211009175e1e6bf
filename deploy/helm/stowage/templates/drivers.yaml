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
  storageCapacity: {{ .capacity }}
  volumeLifecycleModes: [Persistent]
{{- end }}
