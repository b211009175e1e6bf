apiVersion: v1
kind: Namespace
metadata:
  name: stowage
  labels:
    # The node plugin mounts filesystems on its host.
    pod-security.kubernetes.io/enforce: privileged
