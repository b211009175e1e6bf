# Runs stowage with the arguments, variables, sockets and mounts that Hetzner's deployment 2.22 gives its driver.
# Only the two URLs of the stand-in are added. The liveness probe's sidecar is left out.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: csi.hetzner.cloud}
spec: {attachRequired: true, fsGroupPolicy: File, podInfoOnMount: true, seLinuxMount: true}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: sidecars}
provisioner: csi.hetzner.cloud
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: controller, namespace: stowage}
spec:
  selector: {matchLabels: {sidecars: controller}}
  template:
    metadata: {labels: {sidecars: controller}}
    spec:
      serviceAccountName: sidecars
      securityContext: {fsGroup: 1001}
      volumes: [{name: socket, emptyDir: {}}]
      containers:
        - name: driver
          image: "{image}"
          args: [-controller]
          env:
            - {name: CSI_ENDPOINT, value: "unix:///run/csi/socket"}
            - {name: ENABLE_METRICS, value: "true"}
            - {name: METRICS_ENDPOINT, value: "0.0.0.0:9189"}
            - {name: KUBE_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: HCLOUD_TOKEN, value: tttttttttttttttttttttttttttttttttttttttttttttttttttttttttttttttt}
            - {name: HCLOUD_ENDPOINT, value: "{url}/v1"}
            - {name: STOWAGE_HCLOUD_METADATA_URL, value: "{url}/hetzner/v1/metadata"}
          volumeMounts: &socket [{name: socket, mountPath: /run/csi}]
        - name: provisioner
          image: lab.test/csi-provisioner:1
          args: [--default-fstype=ext4, --extra-create-metadata, --feature-gates=Topology=true, --strict-topology]
          volumeMounts: *socket
        - name: resizer
          image: lab.test/csi-resizer:1
          volumeMounts: *socket
        - name: attacher
          image: lab.test/csi-attacher:1
          args: [--default-fstype=ext4]
          volumeMounts: *socket
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: node, namespace: stowage}
spec:
  selector: {matchLabels: {sidecars: node}}
  template:
    metadata: {labels: {sidecars: node}}
    spec:
      nodeSelector: {lab.test/kubelet: stock}
      securityContext: {fsGroup: 1001}
      volumes:
        - {name: dev, hostPath: {path: /dev}}
        - {name: kubelet, hostPath: {path: /var/lib/kubelet}}
        - {name: registry, hostPath: {path: /var/lib/kubelet/plugins_registry/}}
        - {name: socket, hostPath: {path: /var/lib/kubelet/plugins/csi.hetzner.cloud/, type: DirectoryOrCreate}}
      containers:
        - name: driver
          image: "{image}"
          args: [-node]
          securityContext: {privileged: true}
          env:
            - {name: CSI_ENDPOINT, value: "unix:///run/csi/socket"}
            - {name: ENABLE_METRICS, value: "true"}
            - {name: METRICS_ENDPOINT, value: "0.0.0.0:9189"}
            - {name: STOWAGE_HCLOUD_METADATA_URL, value: "{url}/hetzner/v1/metadata"}
          volumeMounts:
            - {name: dev, mountPath: /dev}
            - {name: kubelet, mountPath: /var/lib/kubelet, mountPropagation: Bidirectional}
            - {name: socket, mountPath: /run/csi}
        - name: registrar
          image: lab.test/csi-node-driver-registrar:1
          args: [--kubelet-registration-path=/var/lib/kubelet/plugins/csi.hetzner.cloud/socket]
          volumeMounts: [{name: registry, mountPath: /registration}, {name: socket, mountPath: /run/csi}]
