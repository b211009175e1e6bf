//! Repairing, growing and mounting the filesystem on a backend's block device.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, Dir, DirEntry};
use rustix::io::Errno;

use super::formatting::ensure_filesystem;
use crate::host::filesystem::{self, Allocation, Check, FsType};
use crate::host::loop_device::LoopDevice;
use crate::host::mount::{Detached, FsOption, MountFlags, MountTable};
use crate::host::{self, BlockDevice};
use crate::volume::{Chore, Disk, Error, Result, VolumeId};

#[derive(Clone, Copy, PartialEq)]
pub enum Readiness {
    /// The filesystem is mounted already, and only needs mounting once more.
    Staged,
    Unknown,
}

pub fn mount(
    id: &VolumeId,
    disk: &dyn Disk,
    wanted: Option<FsType>,
    flags: &MountFlags,
    readiness: Readiness,
) -> Result<Detached> {
    let device = disk.device();
    if !device.is_writable() {
        return mount_untouched(id, device, flags);
    }
    let (kind, was_formatted) = ensure_filesystem(id, disk, wanted)?;
    let mut options = flags.options().to_vec();
    // The user's own flags come later, and win.
    if let Some(name) = kind.option_against_holes().filter(|_| disk.allocation() == Allocation::Full) {
        options.insert(0, FsOption { name: name.into(), value: None });
    }
    if readiness == Readiness::Staged {
        return Ok(Detached::filesystem(device, kind, &options)?);
    }

    let was_checked = kind == FsType::Ext4 && prepare_unmounted_ext4(disk)?;
    let mount = match Detached::filesystem(device, kind, &options) {
        // Another driver has mounted it with a read-only superblock, which only a reader can join.
        Err(error) if error.errno() == Some(Errno::BUSY) && flags.is_read_only() => {
            options.push(FsOption { name: "ro".into(), value: None });
            return Ok(Detached::filesystem(device, kind, &options)?);
        }
        other => other?,
    };
    let root = mount.open_root()?;
    if kind.can_grow_mounted()
        && let Err(error) = kind.grow(&root, device)
    {
        // The data is better served at its old size than not at all. An expansion reports the error to its caller.
        tracing::warn!(volume = %id, %error, "the filesystem does not fill its device");
    }
    disk.restore_allocation()?;
    let is_new = was_formatted || disk.is_due(Chore::Owner)? || disk.owner().is_given() && is_untouched(&root);
    if is_new || was_checked {
        remove_empty_lost_and_found(&root);
    }
    if is_new {
        disk.owner().apply(&root)?;
        disk.set_due(Chore::Owner, false)?;
    }
    Ok(mount)
}

/// From here on the content is the workload's, and no unfinished work of ours may overwrite it.
pub fn mount_raw(disk: &dyn Disk, flags: &MountFlags) -> Result<Detached> {
    for chore in [Chore::Format, Chore::Repair] {
        if disk.is_due(chore)? {
            disk.set_due(chore, false)?;
        }
    }
    disk.keep_attached()?;
    if !flags.is_read_only() {
        return Ok(Detached::bind(disk.device().file().as_fd())?);
    }
    let view = LoopDevice::read_only_view(disk.device())?;
    view.pin()?;
    Ok(Detached::bind(view.device().file().as_fd())?)
}

/// Other nodes may be reading the device, so not even the journal is replayed.
fn mount_untouched(id: &VolumeId, device: &BlockDevice, flags: &MountFlags) -> Result<Detached> {
    let reason = "it holds no ext4, xfs or btrfs filesystem, and a reader cannot make one; mount it writable first";
    let kind =
        FsType::detect(device.file())?.ok_or_else(|| Error::Unsuitable { id: id.clone(), reason: reason.into() })?;
    let untouched = ["ro", "norecovery"].map(|name| FsOption { name: name.into(), value: None });
    Ok(Detached::filesystem(device, kind, &[flags.options(), &untouched].concat())?)
}

pub fn grow_mounted(id: &VolumeId, disk: &dyn Disk, kind: FsType, table: &MountTable) -> Result<()> {
    let device = disk.device();
    if kind.can_grow_mounted() {
        // A mount of our own, as the workload's may be read-only.
        kind.grow(&Detached::once_more(device, kind, table)?.open_root()?, device)?;
        disk.restore_allocation()
    } else if filesystem::ext4_has_room(device)? {
        Err(Error::GrowsAtNextStage(id.clone()))
    } else {
        Ok(())
    }
}

/// Mends an interrupted resize or recorded damage, and grows the filesystem if that cannot be done mounted. Says
/// whether fsck ran for a resize.
fn prepare_unmounted_ext4(disk: &dyn Disk) -> Result<bool> {
    let device = disk.device();
    let interrupted = disk.is_due(Chore::Repair)?;
    if interrupted {
        wait_for_earlier_tool(device)?;
        filesystem::check_ext4(device, Check::RepairAll)?;
        disk.set_due(Chore::Repair, false)?;
    }
    if filesystem::ext4_has_errors(device)? && !device.is_claimed()? {
        filesystem::check_ext4(device, Check::RepairSafely)?;
    }
    if FsType::Ext4.can_grow_mounted() || !filesystem::ext4_has_room(device)? || !wait_for_earlier_tool(device)? {
        return Ok(interrupted);
    }
    filesystem::check_ext4(device, Check::RepairSafely)?;
    disk.set_due(Chore::Repair, true)?;
    filesystem::grow_unmounted_ext4(device)?;
    disk.set_due(Chore::Repair, false)?;
    Ok(true)
}

/// A killed tool takes a moment to let go of the device. Says whether the device is now free; if it is not, the
/// tools refuse it.
pub(super) fn wait_for_earlier_tool(device: &BlockDevice) -> Result<bool> {
    Ok(host::wait_briefly(|| Ok(!device.is_claimed()?))?)
}

/// Whether the root is as mkfs left it. Not every disk can keep a note that its owner is still to be set.
fn is_untouched(root: &File) -> bool {
    let is_as_made = root.metadata().is_ok_and(|root| (root.uid(), root.gid(), root.mode() & 0o7777) == (0, 0, 0o755));
    let is_own = |entry: DirEntry| matches!(entry.file_name().to_bytes(), b"." | b".." | b"lost+found");
    is_as_made && Dir::read_from(root).is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(is_own)))
}

/// PostgreSQL and MySQL refuse to initialise a folder that is not empty. `e2fsck` makes this one again at need.
fn remove_empty_lost_and_found(root: &File) {
    let _ = rustix::fs::unlinkat(root, "lost+found", AtFlags::REMOVEDIR);
}
