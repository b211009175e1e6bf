# Made from deploy/helm/stowage by scripts/render-manifests. Do not edit.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stowage-authority
  namespace: "stowage"
  labels:
    app.kubernetes.io/name: stowage
    app.kubernetes.io/instance: "stowage"
    app.kubernetes.io/component: controller
    app.kubernetes.io/version: "0.1.0"
automountServiceAccountToken: false
---
# Bound to no role, and its token is not mounted. It is there for admission policies to name.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stowage-node
  namespace: "stowage"
  labels:
    app.kubernetes.io/name: stowage
    app.kubernetes.io/instance: "stowage"
    app.kubernetes.io/component: node
    app.kubernetes.io/version: "0.1.0"
automountServiceAccountToken: false
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stowage-controller
  namespace: "stowage"
  labels:
    app.kubernetes.io/name: stowage
    app.kubernetes.io/instance: "stowage"
    app.kubernetes.io/component: controller
    app.kubernetes.io/version: "0.1.0"
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: stowage-authority
  namespace: "stowage"
  labels:
    app.kubernetes.io/name: stowage
    app.kubernetes.io/instance: "stowage"
    app.kubernetes.io/component: controller
    app.kubernetes.io/version: "0.1.0"
    kubernetes.io/legacy-token-invalid-since: "2000-01-01"
  annotations:
    kubernetes.io/service-account.name: stowage-authority
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: "stowage-local"
  labels:
    app.kubernetes.io/component: local
    app.kubernetes.io/instance: stowage
    app.kubernetes.io/name: stowage
    app.kubernetes.io/version: 0.1.0
  annotations:
    stowage.csi/default-rank: "3"
provisioner: "local.stowage.csi"
reclaimPolicy: Delete
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stowage-controller
  labels:
    app.kubernetes.io/name: stowage
    app.kubernetes.io/instance: "stowage"
    app.kubernetes.io/component: controller
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # To see who uses a claim.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  # For --claim.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create]
  # To restart the pods of a volume that moves.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [""]
    resources: [events]
    verbs: [get, create, patch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, csidrivers]
    verbs: [list, watch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [get, patch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotclasses]
    verbs: [get, list, watch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents]
    verbs: [get, list, watch, patch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents/status, volumesnapshots/status]
    verbs: [patch]
  # To make one of its own classes the default while there is no other.
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    resourceNames: ["stowage-local"]
    verbs: [patch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotclasses]
    resourceNames: ["stowage-local"]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stowage-controller
  labels:
    app.kubernetes.io/name: stowage
    app.kubernetes.io/instance: "stowage"
    app.kubernetes.io/component: controller
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stowage-controller}
subjects:
  - {kind: ServiceAccount, name: stowage-controller, namespace: "stowage"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stowage-controller
  namespace: "stowage"
  labels:
    app.kubernetes.io/name: stowage
    app.kubernetes.io/instance: "stowage"
    app.kubernetes.io/component: controller
    app.kubernetes.io/version: "0.1.0"
rules:
  # A record of each volume that is being made or moved.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, create, delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csistoragecapacities]
    verbs: [list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stowage-controller
  namespace: "stowage"
  labels:
    app.kubernetes.io/name: stowage
    app.kubernetes.io/instance: "stowage"
    app.kubernetes.io/component: controller
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: stowage-controller}
subjects:
  - {kind: ServiceAccount, name: stowage-controller, namespace: "stowage"}
---
# The controller reads this Service's EndpointSlices to find the nodes. Nothing resolves its name.
apiVersion: v1
kind: Service
metadata:
  name: stowage-local-node
  namespace: "stowage"
  labels:
    app.kubernetes.io/name: stowage
    app.kubernetes.io/instance: "stowage"
    app.kubernetes.io/component: local-node
    app.kubernetes.io/version: "0.1.0"
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: stowage
    app.kubernetes.io/instance: "stowage"
    app.kubernetes.io/component: local-node
  ports:
    - {name: peers, port: 9810}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: stowage-local-node
  namespace: "stowage"
  labels:
    app.kubernetes.io/name: stowage
    app.kubernetes.io/instance: "stowage"
    app.kubernetes.io/component: local-node
    app.kubernetes.io/version: "0.1.0"
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: stowage
      app.kubernetes.io/instance: "stowage"
      app.kubernetes.io/component: local-node
  template:
    metadata:
      labels:
        app.kubernetes.io/component: local-node
        app.kubernetes.io/instance: stowage
        app.kubernetes.io/name: stowage
        app.kubernetes.io/version: 0.1.0
    spec:
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
      tolerations:
      - operator: Exists
      enableServiceLinks: false
      serviceAccountName: stowage-node
      automountServiceAccountToken: false
      # A kill in the middle of a snapshot would leave the workload frozen until the next pod starts.
      terminationGracePeriodSeconds: 900
      # To find the kubelet, and to mount where it looks.
      hostPID: true
      containers:
        - name: stowage
          image: "stowage:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --kubernetes
            - --driver-name=local.stowage.csi
            - --peer-secret-file=/etc/stowage/peers/secret
            - --log-level=info
            - --mode=node
            - --peer-listen=:9810
            - --health-listen=:9808
          # Variables, so that a stowage started by `kubectl exec` has them too.
          env:
            - name: STOWAGE_BACKEND
              value: local
            - name: STOWAGE_POOL
              value: "/var/lib/stowage"
            - name: STOWAGE_CONTROLLER_KEY_FILE
              value: /etc/stowage/controller/key
            - name: STOWAGE_NODE_ID
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: STOWAGE_POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
          ports:
            - {name: peers, containerPort: 9810}
            - {name: health, containerPort: 9808}
          livenessProbe:
            httpGet: {path: /healthz, port: 9808}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: 9808}
            periodSeconds: 5
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          # The default lies in /dev, which is the host's here.
          terminationMessagePath: /tmp/termination-log
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            # For mounts, loop devices and device-mapper, and to set a device's queue in /sys.
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: dev, mountPath: /dev}
            - {name: run, mountPath: /run/stowage}
            - {name: peers, mountPath: /etc/stowage/peers, readOnly: true}
            - {name: controller-key, mountPath: /etc/stowage/controller, readOnly: true}
            # The host's own path, so that messages name it. A disk that is mounted on it later shows up.
            - {name: pool, mountPath: "/var/lib/stowage", mountPropagation: HostToContainer}
      volumes:
        - name: dev
          hostPath: {path: /dev, type: Directory}
        - name: run
          emptyDir: {medium: Memory}
        - name: peers
          secret:
            secretName: "stowage-peers"
            defaultMode: 288 # 0440
            items:
              - key: "token"
                path: secret
        # The controller makes this ConfigMap. Until it arrives, the node lets no contents in or out.
        - name: controller-key
          configMap: {name: stowage-local-node-controller-key, optional: true}
        - name: pool
          hostPath: {path: "/var/lib/stowage", type: DirectoryOrCreate}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stowage-controller
  namespace: "stowage"
  labels:
    app.kubernetes.io/name: stowage
    app.kubernetes.io/instance: "stowage"
    app.kubernetes.io/component: controller
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: stowage
      app.kubernetes.io/instance: "stowage"
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/component: controller
        app.kubernetes.io/instance: stowage
        app.kubernetes.io/name: stowage
        app.kubernetes.io/version: 0.1.0
    spec:
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-cluster-critical
      tolerations:
      - key: CriticalAddonsOnly
        operator: Exists
      - key: node-role.kubernetes.io/control-plane
        operator: Exists
      - key: node-role.kubernetes.io/master
        operator: Exists
      enableServiceLinks: false
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: stowage
                    app.kubernetes.io/instance: "stowage"
                    app.kubernetes.io/component: controller
      serviceAccountName: stowage-controller
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: local
          image: "stowage:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --kubernetes
            - --driver-name=local.stowage.csi
            - --peer-secret-file=/etc/stowage/peers/secret
            - --log-level=info
            - --mode=controller
            - --peer-service=stowage-local-node
            - --health-listen=:9808
          env:
            - name: STOWAGE_BACKEND
              value: local
            - name: STOWAGE_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            # Not an argument, which an image of release 68c652e would refuse.
            - name: STOWAGE_CONTROLLER_SECRET_FILE
              value: /etc/stowage/controller/secret
          ports:
            - {name: local-health, containerPort: 9808}
          livenessProbe:
            httpGet: {path: /healthz, port: 9808}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: 9808}
            periodSeconds: 5
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: run-local, mountPath: /run/stowage}
            - {name: peers, mountPath: /etc/stowage/peers, readOnly: true}
            - {name: controller-secret, mountPath: /etc/stowage/controller, readOnly: true}
      volumes:
        - name: run-local
          emptyDir: {medium: Memory}
        - name: peers
          secret:
            secretName: "stowage-peers"
            defaultMode: 288 # 0440
            items:
              - key: "token"
                path: secret
        - name: controller-secret
          secret:
            secretName: "stowage-authority"
            defaultMode: 288 # 0440
            items:
              - key: token
                path: secret
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: "local.stowage.csi"
  labels:
    app.kubernetes.io/name: stowage
    app.kubernetes.io/instance: "stowage"
    app.kubernetes.io/component: local
    app.kubernetes.io/version: "0.1.0"
spec:
  attachRequired: false
  podInfoOnMount: false
  # The default would skip directory volumes, which have no filesystem type.
  fsGroupPolicy: File
  storageCapacity: true
  volumeLifecycleModes: [Persistent]
