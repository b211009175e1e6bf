# What the chart's default class can do, as Kubernetes' external storage tests want it described.
StorageClass: {FromExistingClassName: stowage-local}
SnapshotClass: {FromExistingClassName: stowage-local}
DriverInfo:
  Name: local.stowage.csi
  # The least that xfs takes.
  SupportedSizeRange: {Min: 320Mi}
  SupportedFsType: {"": {}, ext4: {}, xfs: {}}
  SupportedMountOption: {noatime: {}}
  TopologyKeys: [stowage.csi/node]
  StressTestOptions: {NumPods: 4, NumRestarts: 2}
  VolumeSnapshotStressTestOptions: {NumPods: 3, NumSnapshots: 3}
  Capabilities:
    block: true
    capacity: true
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
    singleNodeVolume: true
    snapshotDataSource: true
    topology: true
