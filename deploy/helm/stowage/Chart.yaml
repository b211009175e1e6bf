apiVersion: v2
name: stowage
description: A CSI storage driver for small clusters, with no sidecars and no kubelet directory to set
type: application
version: 0.1.0
appVersion: "0.1.0"
# CSIStorageCapacity is stable from 1.24.
kubeVersion: ">=1.24.0-0"
keywords: [csi, storage]
