//! Deciding whether a backend's block device may be formatted, and formatting it.

use super::disk::wait_until_free;
use crate::host::filesystem::FsType;
use crate::volume::{Disk, Error, PendingStep, Result, Size, VolumeId};

/// The disk's filesystem, and whether this call made it.
pub fn ensure_filesystem(id: &VolumeId, disk: &dyn Disk, wanted: Option<FsType>) -> Result<(FsType, bool)> {
    let device = disk.device();
    let unsuitable = |reason| Err(Error::Unsuitable { id: id.clone(), reason });
    let interrupted = disk.is_due(PendingStep::Format)?;
    if !interrupted {
        match (FsType::detect(device.file())?, wanted) {
            (Some(found), Some(wanted)) if found != wanted => {
                return unsuitable(format!("it holds {found} and not {wanted}; ask for {found}"));
            }
            (Some(found), _) => return Ok((found, false)),
            (None, _) if disk.is_blank()? => {}
            (None, _) => {
                return unsuitable(
                    "it holds data but no ext4, xfs or btrfs filesystem, and formatting would destroy that; use it \
                     with block access, or repair its filesystem"
                        .into(),
                );
            }
        }
    }
    let kind = wanted.or(disk.filesystem()).unwrap_or_default();
    if device.size()? < kind.minimum_bytes() {
        return unsuitable(format!("{kind} needs at least {}; expand the volume", Size(kind.minimum_bytes())));
    }
    wait_until_free(device)?;
    disk.set_due(PendingStep::Format, true)?;
    kind.format(device, disk.allocation(), &disk.format_options())?;
    disk.set_due(PendingStep::Format, false)?;
    Ok((kind, true))
}
