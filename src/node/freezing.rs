//! Volumes that someone froze and did not thaw, as a backup's hook does when it dies.
//!
//! Only a filesystem that is the volume's own is looked at. A directory's is the pool's, which its administrator may
//! have frozen on purpose.

use std::fs::File;
use std::path::Path;

use super::MountPoint;
use crate::host::filesystem::{self, FsType};
use crate::host::mount::{Detached, Mount};
use crate::host::{BlockDevice, files};
use crate::volume::{Condition, Result, VolumeId};

/// When an unmount thaws the volume.
#[derive(Clone, Copy, PartialEq)]
pub enum Thaw {
    Always,
    /// A hook that is still at work may rely on the freeze while another mount remains.
    IfLastMount,
}

/// The kind and the device of the filesystem, if the mount shows all of one.
fn own_filesystem(mount: &Mount) -> Option<(FsType, String)> {
    let kind = mount.filesystem.parse().ok().filter(|_| mount.root.path() == Path::new("/"))?;
    Some((kind, mount.kernel_device_name()?))
}

/// A volume that cannot be tested counts as healthy.
pub fn condition(point: &MountPoint, mount: &Mount) -> Condition {
    let is_frozen = || -> Result<bool> {
        let Some((kind, device)) = own_filesystem(mount).filter(|_| !mount.has_any_option(&["ro"])) else {
            return Ok(false);
        };
        // This keeps the mount busy while the copy exists. An unmount would otherwise succeed before the final flush.
        let _original = point.enter(files::open_folder)?;
        let copy = point.enter(Detached::copy_of)?;
        copy.record_every_access()?;
        Ok(filesystem::is_left_frozen(kind, &BlockDevice::open_read_only(&device)?, &copy.open_root()?)?)
    };
    if !is_frozen().inspect_err(|error| tracing::debug!(%error, "cannot test for a freeze")).unwrap_or(false) {
        return Condition::Healthy;
    }
    Condition::Abnormal(format!(
        "the filesystem is frozen, so every write waits; unless a backup is at work, run fsfreeze --unfreeze {point} \
         on the node"
    ))
}

/// A frozen filesystem outlives its last mount, and keeps its device. The unmount goes ahead even if the thaw fails.
pub fn thaw_before_unmount(id: &VolumeId, point: &MountPoint, mount: &Mount, when: Thaw) {
    let Some((_, device)) = own_filesystem(mount) else { return };
    let is_last = || -> Result<bool> {
        let table = point.namespace.mounts_covering(|other| other.shows_device(&device))?;
        let place = table.covered_by(mount);
        Ok(table.iter().all(|other| !other.shows_device(&device) || table.covered_by(other) == place))
    };
    let attempt = || {
        if when == Thaw::Always || is_last()? { thaw(id, &point.enter(files::open_folder)?) } else { Ok(()) }
    };
    if let Err(error) = attempt() {
        tracing::warn!(volume = %id, %error, "cannot make sure that the volume is not frozen");
    }
}

pub fn thaw(id: &VolumeId, root: &File) -> Result<()> {
    if filesystem::thaw_unless_copying(root)? {
        tracing::warn!(volume = %id, "thawed a volume that was left frozen");
    }
    Ok(())
}
