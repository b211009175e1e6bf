//! How a PersistentVolume is to be used, in CSI's terms.

use k8s_openapi::api::core::v1::PersistentVolumeSpec;

use super::{Ability, Driver, Error, Result};
use crate::csi::proto::VolumeCapability;
use crate::csi::proto::volume_capability::access_mode::Mode;

pub fn is_block(volume_mode: Option<&str>) -> bool {
    volume_mode == Some("Block")
}

/// The kubelet mounts a PersistentVolume by its first access mode alone, so that must be the one that allows most.
pub fn widest_first(modes: Option<Vec<String>>) -> Option<Vec<String>> {
    let mut modes = modes?;
    modes.sort_by_key(|mode| (mode != "ReadWriteMany", mode == "ReadOnlyMany"));
    Some(modes)
}

/// One capability for each access mode, as CreateVolume takes them.
pub fn each(driver: &Driver, volume: &PersistentVolumeSpec) -> Result<Vec<VolumeCapability>> {
    volume.access_modes.iter().flatten().map(|mode| with_mode(driver, volume, mode)).collect()
}

/// The one capability that covers all access modes, as attaching and expanding take it.
pub fn combined(driver: &Driver, volume: &PersistentVolumeSpec) -> Result<VolumeCapability> {
    let modes = volume.access_modes.as_deref().unwrap_or_default();
    match modes {
        _ if modes.iter().any(|mode| mode == "ReadWriteMany") => with_mode(driver, volume, "ReadWriteMany"),
        [first, rest @ ..] if rest.iter().all(|mode| mode == first) => with_mode(driver, volume, first),
        _ => Err(Error::unusable(format!("CSI has no access mode that covers {modes:?}; give the volume only one"))),
    }
}

fn with_mode(driver: &Driver, volume: &PersistentVolumeSpec, mode: &str) -> Result<VolumeCapability> {
    let mode = match (mode, driver.can(Ability::SingleNodeMultiWriter)) {
        ("ReadWriteMany", _) => Mode::MultiNodeMultiWriter,
        ("ReadOnlyMany", _) => Mode::MultiNodeReaderOnly,
        ("ReadWriteOnce", true) => Mode::SingleNodeMultiWriter,
        ("ReadWriteOncePod", true) => Mode::SingleNodeSingleWriter,
        ("ReadWriteOnce" | "ReadWriteOncePod", false) => Mode::SingleNodeWriter,
        _ => return Err(Error::unusable(format!("the access mode {mode:?} is unknown; use ReadWriteOnce"))),
    };
    let filesystem = volume.csi.as_ref().and_then(|source| source.fs_type.as_ref());
    let flags = volume.mount_options.clone().unwrap_or_default();
    Ok(VolumeCapability::new(is_block(volume.volume_mode.as_deref()), filesystem, flags, mode))
}
