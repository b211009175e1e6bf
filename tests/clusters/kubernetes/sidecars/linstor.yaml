# Runs stowage with the commands, arguments, variables, sockets and mounts that the Piraeus operator gives LINBIT's
# driver. The sidecars for the liveness probe and for volume health are left out.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: linstor.csi.linbit.com}
spec: {attachRequired: true, podInfoOnMount: true, seLinuxMount: true, storageCapacity: true}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: sidecars}
provisioner: linstor.csi.linbit.com
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters: {linstor.csi.linbit.com/placementCount: "2", linstor.csi.linbit.com/storagePool: pool_k8s}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata: {name: sidecars}
driver: linstor.csi.linbit.com
deletionPolicy: Delete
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
      enableServiceLinks: false
      volumes: [{name: socket, emptyDir: {}}]
      initContainers:
        - name: wait
          image: "{image}"
          command: [/linstor-wait-until, api-online]
          env: [{name: LS_CONTROLLERS, value: "{url}"}]
          securityContext: &confined {readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
      containers:
        - name: driver
          image: "{image}"
          args: ["--csi-endpoint=unix:///csi/csi.sock", --label-by-storage-pool=false, --property-namespace=Aux/topology]
          env: [{name: ADDRESS, value: /csi/csi.sock}, {name: LS_CONTROLLERS, value: "{url}"}]
          securityContext: *confined
          volumeMounts: &socket [{name: socket, mountPath: /csi}]
        - name: provisioner
          image: lab.test/csi-provisioner:1
          args: [--csi-address=/csi/csi.sock, --timeout=1m, --leader-election, --worker-threads=10, --default-fstype=ext4,
                 --extra-create-metadata, --feature-gates=Topology=true, --enable-capacity, --capacity-ownerref-level=2]
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          volumeMounts: *socket
        - name: resizer
          image: lab.test/csi-resizer:1
          args: [--csi-address=/csi/csi.sock, --timeout=1m, --leader-election, --workers=10, --handle-volume-inuse-error=false]
          volumeMounts: *socket
        - name: snapshotter
          image: lab.test/csi-snapshotter:1
          args: [--csi-address=/csi/csi.sock, --timeout=1m, --leader-election, --worker-threads=10]
          volumeMounts: *socket
        - name: attacher
          image: lab.test/csi-attacher:1
          args: [--csi-address=/csi/csi.sock, --timeout=1m]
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
      automountServiceAccountToken: false
      enableServiceLinks: false
      volumes:
        - {name: dev, hostPath: {path: /dev}}
        - {name: kubelet, hostPath: {path: /var/lib/kubelet}}
        - {name: mount, hostPath: {path: /run/mount, type: DirectoryOrCreate}}
        - {name: registry, hostPath: {path: /var/lib/kubelet/plugins_registry}}
        - {name: socket, hostPath: {path: /var/lib/kubelet/plugins/linstor.csi.linbit.com, type: DirectoryOrCreate}}
      initContainers:
        - name: wait
          image: "{image}"
          command: [/linstor-wait-until, satellite-online, $(KUBE_NODE_NAME)]
          env: &variables
            - {name: KUBE_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: LS_CONTROLLERS, value: "{url}"}
      containers:
        - name: driver
          image: "{image}"
          args: ["--csi-endpoint=unix:///csi/csi.sock", --label-by-storage-pool=false, --property-namespace=Aux/topology,
                 --node=$(KUBE_NODE_NAME)]
          env: *variables
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: dev, mountPath: /dev}
            - {name: kubelet, mountPath: /var/lib/kubelet, mountPropagation: Bidirectional}
            - {name: mount, mountPath: /run/mount}
            - {name: socket, mountPath: /csi}
        - name: registrar
          image: lab.test/csi-node-driver-registrar:1
          args: [--csi-address=/csi/csi.sock, --kubelet-registration-path=/var/lib/kubelet/plugins/linstor.csi.linbit.com/csi.sock]
          securityContext: {readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: registry, mountPath: /registration}, {name: socket, mountPath: /csi}]
