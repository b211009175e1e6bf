# What the sidecars of either controller may do. Stowage shares their account, and gets nothing for itself.
apiVersion: v1
kind: Namespace
metadata: {name: stowage}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: sidecars, namespace: stowage}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: sidecars}
rules:
  - apiGroups: ["", apps, storage.k8s.io, snapshot.storage.k8s.io]
    resources: [csinodes, nodes, pods, replicasets, storageclasses, volumeattributesclasses, volumesnapshotclasses, volumesnapshots]
    verbs: [get, list, watch]
  - apiGroups: ["", storage.k8s.io, snapshot.storage.k8s.io]
    resources:
      - persistentvolumeclaims
      - persistentvolumeclaims/status
      - volumeattachments
      - volumeattachments/status
      - volumesnapshotcontents
      - volumesnapshotcontents/status
    verbs: [get, list, watch, update, patch]
  - apiGroups: ["", coordination.k8s.io, storage.k8s.io]
    resources: [csistoragecapacities, events, leases, persistentvolumes]
    verbs: [get, list, watch, create, update, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: sidecars}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sidecars}
subjects: [{kind: ServiceAccount, name: sidecars, namespace: stowage}]
