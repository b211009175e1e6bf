//! What sets one backend apart from another. Code above the backends asks this, and never a backend's name.

#[derive(Clone, Copy)]
pub struct Features {
    /// Volumes are disks that the controller attaches to a node. They need no staging, and there is no pool.
    pub attaches: bool,
    /// Snapshots, restores and clones.
    pub copies: bool,
    pub reports_capacity: bool,
    pub has_topology: bool,
    /// Each volume lies on one node, which a request can choose.
    pub is_node_local: bool,
    /// A filesystem for many nodes is mounted by one, which serves it over NFS.
    pub exports: bool,
    /// Readers need no such server, since each node can mount the disk while nobody writes.
    pub attaches_to_many_readers: bool,
    /// Stowage gives volumes to a workload's group. Otherwise the kubelet does so, for every volume.
    pub applies_mount_group: bool,
    /// A volume remembers the filesystem that it was created for.
    pub records_filesystem: bool,
    /// A size is rounded up by less than this many bytes.
    pub size_step: u64,
    pub max_volumes_per_node: Option<u32>,
    pub fails_over_by_default: bool,
    /// A node asks the backend's API too, and so needs credentials.
    pub node_needs_api: bool,
    pub uses_luks: bool,
    pub uses_drbd: bool,
}

impl Features {
    /// Each backend states how it differs from this.
    pub const BASE: Self = Self {
        attaches: false,
        copies: true,
        reports_capacity: true,
        has_topology: true,
        is_node_local: false,
        exports: true,
        attaches_to_many_readers: false,
        applies_mount_group: false,
        records_filesystem: true,
        size_step: 4096,
        max_volumes_per_node: None,
        fails_over_by_default: false,
        node_needs_api: false,
        uses_luks: false,
        uses_drbd: false,
    };
}
