{{- range $backend := include "stowage.backends" . | fromYaml }}
{{- $name := include "stowage.nodeName" (list $ $backend) }}
{{- $component := print $backend.name "-node" }}
{{- $pool := and $backend.pooled (clean $backend.pool) }}
{{- $kubeletDir := and $.Values.kubeletDir (clean $.Values.kubeletDir) }}
{{- /* By way of JSON, so that 0 counts as given and a large number does not come out as 5e+09. */}}
{{- $headroom := toJson $.Values.headroom | trimAll "\"" | replace "null" "" }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "stowage.labels" (list $ $component) | nindent 4 }}
  {{- if $backend.createPool }}
  annotations:
    stowage.csi/created-pool: {{ $pool | quote }}
  {{- end }}
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ $.Values.node.maxUnavailable | default 1 }}}
  selector:
    matchLabels: {{- include "stowage.selector" (list $ $component) | nindent 6 }}
  template:
    metadata: {{- include "stowage.podMetadata" (list $ $component $.Values.node) | nindent 6 }}
    spec:
      {{- include "stowage.placement" (list $ $backend.nodeSelector (include "stowage.nodeValues" (list $ $backend) | fromYaml)) | nindent 6 }}
      serviceAccountName: {{ include "stowage.name" $ }}-node
      automountServiceAccountToken: false
      # A kill in the middle of a snapshot would leave the workload frozen until the next pod starts.
      terminationGracePeriodSeconds: 900
      {{- if not $kubeletDir }}
      # To find the kubelet, and to mount where it looks.
      hostPID: true
      {{- end }}
      containers:
        - name: stowage
          {{- include "stowage.image" $ | nindent 10 }}
          args:
            {{- include "stowage.arguments" (list $ $backend) | nindent 12 }}
            - --mode=node
            - --peer-listen=:9810
            - --health-listen=:9808
            {{- with $kubeletDir }}
            - {{ print "--kubelet-dir=" . | quote }}
            {{- end }}
            {{- if and (eq $backend.name "shared") $.Values.forgetNodes }}
            - --forget-nodes={{ join "," $.Values.forgetNodes }}
            {{- end }}
          # Variables, so that a stowage started by `kubectl exec` has them too.
          env:
            {{- include "stowage.backendEnv" (list $backend "node") | nindent 12 }}
            {{- if $pool }}
            - name: STOWAGE_POOL
              value: {{ $pool | quote }}
            {{- end }}
            {{- with include "stowage.poolsEnv" (list $ $backend) | trim }}
            {{- nindent 12 . }}
            {{- end }}
            - name: STOWAGE_CONTROLLER_KEY_FILE
              value: /etc/stowage/controller/key
            {{- with and $pool $headroom }}
            - name: STOWAGE_HEADROOM
              value: {{ quote . }}
            {{- end }}
            {{- with include "stowage.backupEnv" (list $ "node") }}
            {{- nindent 12 . }}
            {{- end }}
            {{- if ne $backend.name "hcloud" }}
            - name: STOWAGE_NODE_ID
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- end }}
            - name: STOWAGE_POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            {{- with $.Values.node.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: peers, containerPort: 9810}
            - {name: health, containerPort: 9808}
          {{- include "stowage.health" 9808 | nindent 10 }}
          # The default lies in /dev, which is the host's here.
          terminationMessagePath: /tmp/termination-log
          resources: {{- include "stowage.resources" (list $ $.Values.node.resources) | nindent 12 }}
          securityContext:
            # For mounts, loop devices and device-mapper, and to set a device's queue in /sys.
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: dev, mountPath: /dev}
            - {name: run, mountPath: /run/stowage}
            {{- with include "stowage.linstorMount" $backend }}
            {{- nindent 12 . }}
            {{- end }}
            {{- with include "stowage.backupMounts" (list $ "node") }}
            {{- nindent 12 . }}
            {{- end }}
            - {name: peers, mountPath: /etc/stowage/peers, readOnly: true}
            - {name: controller-key, mountPath: /etc/stowage/controller, readOnly: true}
            {{- if $pool }}
            # The host's own path, so that messages name it. A disk that is mounted on it later shows up.
            - {name: pool, mountPath: {{ $pool | quote }}, mountPropagation: HostToContainer}
            {{- end }}
            {{- with include "stowage.poolsMounts" (list $ $backend) | trim }}
            {{- nindent 12 . }}
            {{- end }}
            {{- with $kubeletDir }}
            - {name: kubelet, mountPath: {{ quote . }}, mountPropagation: Bidirectional}
            {{- end }}
      volumes:
        - name: dev
          hostPath: {path: /dev, type: Directory}
        - name: run
          emptyDir: {medium: Memory}
        {{- with include "stowage.linstorVolume" $backend }}
        {{- nindent 8 . }}
        {{- end }}
        {{- with include "stowage.backupVolumes" (list $ "node") }}
        {{- nindent 8 . }}
        {{- end }}
        {{- include "stowage.peerSecretVolume" $ | nindent 8 }}
        # The controller makes this ConfigMap. Until it arrives, the node lets no contents in or out.
        - name: controller-key
          configMap: {name: {{ $name }}-controller-key, optional: true}
        {{- if $pool }}
        - name: pool
          hostPath: {path: {{ $pool | quote }}, type: DirectoryOrCreate}
        {{- end }}
        {{- with include "stowage.poolsVolumes" (list $ $backend) | trim }}
        {{- nindent 8 . }}
        {{- end }}
        {{- with $kubeletDir }}
        - name: kubelet
          hostPath: {path: {{ quote . }}, type: Directory}
        {{- end }}
---
# The controller reads this Service's EndpointSlices to find the nodes. Nothing resolves its name.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "stowage.labels" (list $ $component) | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "stowage.selector" (list $ $component) | nindent 4 }}
  ports:
    - {name: peers, port: 9810}
{{- end }}
