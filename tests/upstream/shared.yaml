# What the chart's class for `shared` can do, as Kubernetes' external storage tests want it described.
StorageClass: {FromExistingClassName: stowage-shared}
SnapshotClass: {FromExistingClassName: stowage-shared}
DriverInfo:
  Name: shared.stowage.csi
  # The least that xfs takes.
  SupportedSizeRange: {Min: 320Mi}
  SupportedFsType: {"": {}, ext4: {}, xfs: {}}
  SupportedMountOption: {noatime: {}}
  StressTestOptions: {NumPods: 4, NumRestarts: 2}
  VolumeSnapshotStressTestOptions: {NumPods: 3, NumSnapshots: 3}
  # The chart publishes no `capacity` for this backend, since all nodes have the same.
  Capabilities:
    # A directory has no filesystem of its own that could be larger.
    FSResizeFromSourceNotSupported: true
    RWX: true
    block: true
    capReadOnlyMany: true
    controllerExpansion: true
    exec: true
    fsGroup: true
    multiplePVsSameID: true
    multipods: true
    nodeExpansion: true
    offlineExpansion: true
    onlineExpansion: true
    persistence: true
    pvcDataSource: true
    readWriteOncePod: true
    snapshotDataSource: true
    volumeMountGroup: true
