//! Taking a volume away from a path.

use super::freezing::{self, Thaw};
use super::mount_point::{MountPoint, remove_if_empty};
use super::rescue;
use crate::host::mount;
use crate::volume::{Error, ErrorKind, NodeBackend, Result, VolumeId};

#[derive(PartialEq)]
enum Outcome {
    Unmounted,
    NoMount,
    /// Something else is mounted there, and stays.
    NotOurs,
}

/// The staging folder is the orchestrator's, and stays.
pub fn unstage(backend: &dyn NodeBackend, id: &VolumeId, staging: &MountPoint) -> Result<()> {
    let device_file = staging.device_file();
    if unmount_own(backend, id, staging, Thaw::Always)? != Outcome::NotOurs
        && unmount_own(backend, id, &device_file, Thaw::Always)? != Outcome::NotOurs
        && device_file.is_file()?
    {
        device_file.enter(remove_if_empty)?;
    }
    Ok(())
}

pub fn unpublish(backend: &dyn NodeBackend, id: &VolumeId, target: &MountPoint) -> Result<()> {
    let outcome = unmount_own(backend, id, target, Thaw::IfLastMount)?;
    if outcome == Outcome::NotOurs || (!target.is_file()? && target.enter(remove_if_empty)?) {
        return Ok(());
    }
    // With no mount and no volume, nothing shows that the files at this path are ours to move.
    if outcome == Outcome::NoMount
        && let Err(error) = backend.condition(id)
    {
        return Err(if error.kind() == ErrorKind::Unreachable { Error::NoVolume(id.clone()) } else { error });
    }
    if target.enter(remove_if_empty)? { Ok(()) } else { rescue::move_to_safety(backend, id, target) }
}

fn unmount_own(backend: &dyn NodeBackend, id: &VolumeId, point: &MountPoint, thaw: Thaw) -> Result<Outcome> {
    let mut outcome = Outcome::NoMount;
    while let Some(top) = point.mount()? {
        if backend.is_mount_of(id, &top) {
            let _under_way = backend.begin_unmount(id, &top);
            freezing::thaw_before_unmount(id, point, &top, thaw);
            point.enter(mount::unmount)?;
            outcome = Outcome::Unmounted;
        } else if point
            .namespace
            .mounts()?
            .iter()
            .any(|below| below.point == top.point && backend.is_mount_of(id, below))
        {
            let problem = "something else is mounted over the volume there; unmount that first";
            return Err(Error::BadMountPoint { path: top.point, problem });
        } else {
            tracing::warn!(volume = %id, path = %point, "left a mount alone that is not this volume's");
            return Ok(Outcome::NotOurs);
        }
    }
    Ok(outcome)
}
