{{- /*
Once, and on one node. A node that lacks the filesystem then finds no pool and says so, where one that was told the
same at each start would quietly make a pool of its own.
*/}}
{{- with (include "stowage.backends" . | fromYaml).shared }}
{{- $pool := clean .pool }}
{{- $installed := and .createPool (lookup "apps/v1" "DaemonSet" $.Release.Namespace (include "stowage.nodeName" (list $ .))) }}
{{- if and .createPool (ne $pool (dig "metadata" "annotations" "stowage.csi/created-pool" "" $installed)) }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "stowage.name" $ }}-create-pool
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "stowage.labels" (list $ "create-pool") | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    metadata: {{- include "stowage.podMetadata" (list $ "create-pool" $.Values.node) | nindent 6 }}
    spec:
      {{- /* The node plugin's tolerations would admit a node that is lost. */}}
      {{- $values := merge (pick $.Values.controller "tolerations") (pick $.Values.node "affinity") }}
      {{- include "stowage.placement" (list $ .nodeSelector $values) | nindent 6 }}
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: create-pool
          {{- include "stowage.image" $ | nindent 10 }}
          command: [touch, /pool/start-afresh]
          resources: {{- toYaml $.Values.node.resources | nindent 12 }}
          securityContext:
            # SELinux lets no other container write to a folder of the host.
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: pool, mountPath: /pool}
      volumes:
        - name: pool
          hostPath: {path: {{ quote $pool }}, type: DirectoryOrCreate}
{{- end }}
{{- end }}
