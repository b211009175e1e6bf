image:
  repository: stowage
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Volumes in a folder on each node. A volume is usable only on the node that holds it, unless it is ReadWriteMany or ReadOnlyMany.
# By default it is an ext4 image whose whole size is reserved in the pool.
local:
  enabled: true
  # Kubernetes stores this with each volume, so it must not change once there are any.
  driverName: local.stowage.csi
  # The folder on each node.
  pool: /var/lib/stowage
  # Further pools by name, such as {fast: /mnt/nvme, big: "lvm:vg0/thin"}. A class chooses one with its parameter `pool`.
  # A node that lacks a pool's disk does without.
  extraPools: {}
  # The nodes that get the plugin. Empty means every Linux node.
  nodeSelector: {}
  # By name. An entry that is null is left out.
  storageClasses:
    stowage-local:
      # Unset means that it is the default class while the cluster has no other. True means always, and false never.
      # default: true
      annotations: {}
      labels: {}
      reclaimPolicy: Delete
      volumeBindingMode: WaitForFirstConsumer
      allowVolumeExpansion: true
      # For example {csi.storage.k8s.io/fstype: xfs}, {preallocate: false} for an image that takes space as it is
      # written, or {type: directory} for a plain folder, whose size only a quota enforces.
      parameters: {}
      mountOptions: []
  # Made only in a cluster that has the VolumeSnapshotClass resource. They take default, annotations and labels too.
  snapshotClasses:
    stowage-local:
      deletionPolicy: Delete
    # Its snapshots are backups. Such a class is made only when backup.repository is set.
    stowage-local-backup:
      deletionPolicy: Delete
      parameters: {backup: "true"}

# Volumes in a folder of a filesystem that every node has mounted. A volume is usable on any node.
# By default it is a plain folder, whose size is not enforced.
shared:
  enabled: false
  driverName: shared.stowage.csi
  # Required. The folder, at the same path on every node.
  pool: ""
  # Make the pool although stowage cannot tell that the folder is shared. It is done once, on one node.
  createPool: false
  nodeSelector: {}
  storageClasses:
    stowage-shared:
      volumeBindingMode: Immediate
  snapshotClasses:
    stowage-shared:
      deletionPolicy: Delete
    stowage-shared-backup:
      deletionPolicy: Delete
      parameters: {backup: "true"}

# Hetzner Cloud volumes. A volume is usable on any server in its location.
hcloud:
  enabled: false
  # The name of Hetzner's own driver, whose volumes stowage then serves. Uninstall that driver first.
  driverName: csi.hetzner.cloud
  # The Secret, in the release's namespace, with a Read & Write token. Only the controller gets it.
  tokenSecret: hcloud
  tokenSecretKey: token
  # Variables for the controller and the nodes, such as HCLOUD_VOLUME_EXTRA_LABELS.
  env: {}
  # Dedicated (Robot) servers are always left out.
  nodeSelector: {}
  storageClasses:
    hcloud-volumes:
      volumeBindingMode: WaitForFirstConsumer
  # Hetzner has no snapshots of volumes, so these can only be backups.
  snapshotClasses:
    stowage-hcloud-backup:
      deletionPolicy: Delete
      parameters: {backup: "true"}

# Volumes that LINSTOR replicates with DRBD. A volume is usable on any node that runs a LINSTOR satellite.
linstor:
  enabled: false
  # The name of LINBIT's own driver, whose volumes stowage then serves. Uninstall that driver first.
  driverName: linstor.csi.linbit.com
  # Required. The URLs of LINSTOR's controllers, such as [http://linstor-controller.piraeus-datastore:3370].
  controllers: []
  # Secrets of yours, in the release's namespace, with these keys. One Secret may serve as several.
  caSecret: "" # ca.crt
  clientSecret: "" # tls.crt and tls.key
  loginSecret: "" # username and password
  tokenSecret: "" # token
  # Where LINSTOR keeps the properties of a node that become its topology. `auto` is Aux/topology under the Piraeus
  # operator, and else Aux.
  propertyNamespace: auto
  # Label each node with its storage pools. `auto` does, unless propertyNamespace finds the operator.
  labelByStoragePool: auto
  # The nodes that get the plugin. Each must be a satellite of the same name.
  nodeSelector: {}
  storageClasses:
    stowage-linstor:
      volumeBindingMode: WaitForFirstConsumer
      # For example {autoPlace: "3", storagePool: pool_k8s}. A volume with one replica is lost with its node.
      parameters: {autoPlace: "2"}
  snapshotClasses:
    stowage-linstor:
      deletionPolicy: Delete
    stowage-linstor-backup:
      deletionPolicy: Delete
      parameters: {backup: "true"}

# Scheduled, encrypted backups of every volume, in restic's format.
backup:
  # Setting it turns backups on: s3:https://HOST/BUCKET/PREFIX, rest:https://HOST/PATH, or a folder such as
  # /mnt/nas/backups. A folder must exist, inside a filesystem that every node has mounted, and the controller then
  # runs as root.
  repository: ""
  # A Secret of yours, in the release's namespace, whose keys are restic's variables. Empty means stowage-backup.
  #   always:  RESTIC_PASSWORD
  #   s3:      AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, and if needed AWS_DEFAULT_REGION and AWS_SESSION_TOKEN
  #   rest:    if needed, RESTIC_REST_USERNAME and RESTIC_REST_PASSWORD
  # The chart never makes the password, because you need a copy outside the cluster. Pods see a new password by
  # themselves, and new credentials when they are restarted.
  existingSecret: ""
  # A Secret of yours with ca.crt, the authority of the server's certificate. It may be the same Secret.
  caSecret: ""
  # For volumes that choose none: nightly, hourly, weekly, an interval such as 6h, a cron line in UTC, or "off" in
  # quotes. Empty means nightly.
  schedule: ""
  # Which scheduled backups they keep. Empty means "7 last, 7 daily, 4 weekly, 6 monthly".
  keep: ""
  # Is added to each container's memory request, and to its limit if it has one. Empty means 256Mi.
  memory: ""

# For the local and shared volumes of classes with the parameter `encrypted: "true"`.
encryption:
  # A Secret of yours, in the release's namespace, with the key encryption-passphrase. The chart never makes it, because
  # you need a copy outside the cluster.
  existingSecret: ""

# Moves pods off a lost node once the storage proves that the node cannot write.
failover:
  # Unset means on for linstor alone. True turns it on for hcloud too.
  enabled: null

# What reserved volumes and copies leave free on the filesystem of a local or shared pool: a size such as 5G, or a share
# such as 10%. Empty means 20% of a filesystem that the kubelet uses too, and otherwise 1% up to 1 GiB.
headroom: ""

# Empty means that each node finds its kubelet, which needs hostPID. Otherwise, the kubelet's directory on every node.
kubeletDir: ""

# Nodes that are gone for good. Their local volumes count as deleted, and their shared ones as unmounted.
forgetNodes: []

# A Secret of yours, in the release's namespace, that holds the peer secret. Empty means that the cluster makes one.
existingSecret: ""
existingSecretKey: secret

# error, warn, info or debug.
logLevel: info
# text or json.
logFormat: text

# Every container serves /metrics on its health port, whatever is set here.
monitoring:
  # These two need the Prometheus Operator. Give them the labels that your Prometheus selects by.
  podMonitor:
    enabled: false
    labels: {}
    # Such as 30s. Empty means that of your Prometheus.
    interval: ""
    metricRelabelings: []
  prometheusRule:
    enabled: false
    labels: {}
    # Alerts to leave out, such as [StowagePoolOvercommitted].
    disabledAlerts: []
  # A ConfigMap with the label grafana_dashboard, which Grafana's sidecar looks for.
  dashboard:
    enabled: false
    labels: {}
    annotations: {}

# No memory limits: a filesystem check needs memory in proportion to the volume, and the controller to the cluster.
node:
  # How many nodes an upgrade leaves without the plugin at once. A node that is down counts.
  maxUnavailable: 1
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  tolerations:
    - operator: Exists
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  extraEnv: []

controller:
  # One works at a time. Another takes over within seconds of the loss of its node.
  # Unset means 1, or 2 with failover, which must outlive any one node.
  replicas: null
  # Lets the controller read any Secret, for classes that name a provisioner, snapshotter or controller secret.
  readSecrets: false
  # A Secret of yours whose key `secret` holds the controller's own secret. Empty means that the cluster makes one.
  existingSecret: ""
  priorityClassName: system-cluster-critical
  # For each backend's container. Its memory grows with the cluster's claims; this is meant for up to 10,000.
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  # Not every taint, or it would never leave a node that is drained or lost.
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    - {key: node-role.kubernetes.io/master, operator: Exists}
  nodeSelector: {}
  # Empty means that replicas prefer different nodes.
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  extraEnv: []
