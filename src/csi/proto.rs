//! The CSI messages, clients and servers, generated from `proto/csi.proto`.

use volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume, access_mode::Mode};

tonic::include_proto!("csi.v1");

impl VolumeCapability {
    pub(crate) fn new(is_block: bool, filesystem: Option<impl ToString>, mount_flags: Vec<String>, mode: Mode) -> Self {
        let fs_type = filesystem.map(|kind| kind.to_string()).unwrap_or_default();
        let mount = MountVolume { fs_type, mount_flags, ..Default::default() };
        let access = if is_block { AccessType::Block(BlockVolume {}) } else { AccessType::Mount(mount) };
        Self { access_type: Some(access), access_mode: Some(AccessMode { mode: mode.into() }) }
    }
}
