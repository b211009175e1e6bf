{{- $backends := include "stowage.backends" . | fromYaml }}
{{- $backup := include "stowage.backup" . | fromYaml }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "stowage.name" . }}-controller
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" (list . "controller") | nindent 4 }}
spec:
  replicas: {{ include "stowage.controllerReplicas" . }}
  selector:
    matchLabels: {{- include "stowage.selector" (list . "controller") | nindent 6 }}
  template:
    metadata: {{- include "stowage.podMetadata" (list . "controller" .Values.controller) | nindent 6 }}
    spec:
      {{- include "stowage.placement" (list . .Values.controller.nodeSelector .Values.controller) | nindent 6 }}
      {{- if not .Values.controller.affinity }}
      affinity:
        {{- if $backends.hcloud }}
        # On a cloud server it can find out its location.
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 1
              preference:
                matchExpressions: [{key: instance.hetzner.cloud/provided-by, operator: In, values: [cloud]}]
        {{- end }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "stowage.selector" (list . "controller") | nindent 20 }}
      {{- end }}
      serviceAccountName: {{ include "stowage.name" . }}-controller
      securityContext:
        {{- if $backup.folder }}
        # The nodes write the repository's files as root, and SELinux lets no ordinary container at a folder of the host.
        runAsUser: 0
        seLinuxOptions: {type: spc_t}
        {{- else }}
        runAsNonRoot: true
        runAsUser: 65532
        {{- end }}
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        {{- range $backend := $backends }}
        - name: {{ $backend.name }}
          {{- include "stowage.image" $ | nindent 10 }}
          args:
            {{- include "stowage.arguments" (list $ $backend) | nindent 12 }}
            - --mode=controller
            - --peer-service={{ include "stowage.nodeName" (list $ $backend) }}
            {{- if not $backend.pooled }}
            - --failover={{ $backend.failover }}
            {{- end }}
            - --health-listen=:{{ $backend.health }}
            {{- with and $backend.pooled $.Values.forgetNodes }}
            - --forget-nodes={{ join "," . }}
            {{- end }}
          env:
            {{- include "stowage.backendEnv" (list $backend "controller") | nindent 12 }}
            - name: STOWAGE_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            # Not an argument, which an image of release 68c652e would refuse.
            - name: STOWAGE_CONTROLLER_SECRET_FILE
              value: /etc/stowage/controller/secret
            {{- with include "stowage.backupEnv" (list $ "controller") }}
            {{- nindent 12 . }}
            {{- end }}
            {{- with $.Values.controller.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: {{ $backend.name }}-health, containerPort: {{ $backend.health }}}
          {{- include "stowage.health" $backend.health | nindent 10 }}
          resources: {{- include "stowage.resources" (list $ $.Values.controller.resources) | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]{{ if $backup.folder }}, add: [DAC_OVERRIDE]{{ end }}}
          volumeMounts:
            - {name: run-{{ $backend.name }}, mountPath: /run/stowage}
            - {name: peers, mountPath: /etc/stowage/peers, readOnly: true}
            - {name: controller-secret, mountPath: /etc/stowage/controller, readOnly: true}
            {{- with include "stowage.backupMounts" (list $ "controller") }}
            {{- nindent 12 . }}
            {{- end }}
            {{- with include "stowage.linstorMount" $backend }}
            {{- nindent 12 . }}
            {{- end }}
        {{- end }}
      volumes:
        {{- range $backends }}
        - name: run-{{ .name }}
          {{- /* The repository's cache lies here, and must not count as memory. */}}
          emptyDir: {{ if $backup }}{}{{ else }}{medium: Memory}{{ end }}
        {{- with include "stowage.linstorVolume" . }}
        {{- nindent 8 . }}
        {{- end }}
        {{- end }}
        {{- with include "stowage.backupVolumes" (list $ "controller") }}
        {{- nindent 8 . }}
        {{- end }}
        {{- include "stowage.peerSecretVolume" . | nindent 8 }}
        - name: controller-secret
          secret:
            secretName: {{ include "stowage.controllerSecretName" . | quote }}
            defaultMode: 288 # 0440
            items:
              - key: {{ ternary "token" "secret" (empty .Values.controller.existingSecret) }}
                path: secret
