//! Mounting and growing the filesystem on a backend's block device.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, Dir, DirEntry};
use rustix::io::Errno;

use super::formatting::ensure_filesystem;
use super::{freezing, repair};
use crate::host::block_device::{self, Serial};
use crate::host::filesystem::{self, Allocation, FsType, ext4};
use crate::host::loop_device::LoopDevice;
use crate::host::mount::{Detached, FsOption, MountFlags, MountTable};
use crate::host::{self, BlockDevice, Owner};
use crate::volume::{Disk, Error, ErrorKind, PendingStep, Result, Size, VolumeId};

#[derive(Clone, Copy, PartialEq)]
pub enum Readiness {
    /// The filesystem is mounted already, and only needs mounting once more.
    Staged,
    /// No workload on this node has the filesystem mounted.
    Unused,
    Unknown,
}

/// The least that mkfs or a mount writes.
const WORKING_BYTES: u64 = 1 << 20;

pub fn mount(
    id: &VolumeId,
    disk: &dyn Disk,
    wanted: Option<FsType>,
    flags: &MountFlags,
    readiness: Readiness,
) -> Result<Detached> {
    let lack_of_room = || disk.thin()?.ensure_room(WORKING_BYTES, "mount it").err();
    // The check frees what space it can. The mount is tried regardless, as a failed write harms no sound filesystem.
    lack_of_room();
    try_mount(id, disk, wanted, flags, readiness).map_err(|error| match error {
        // To the kernel and the tools, a full pool looks like a failing disk.
        Error::Host(_) if error.kind() == ErrorKind::Internal => lack_of_room().unwrap_or(error),
        other => other,
    })
}

fn try_mount(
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
    // The user's own flags come later, and win.
    let mut options = [option_for_space(disk, kind).as_slice(), flags.options()].concat();
    if readiness == Readiness::Staged {
        return Ok(Detached::filesystem(device, kind, &options)?);
    }

    // A filesystem that was unmounted while frozen lives on, still frozen, and holds its device.
    let may_be_frozen = readiness == Readiness::Unused && !was_formatted && device.is_held_exclusively()?;
    renew_identity_if_due(disk)?;
    let was_checked = repair::prepare(disk, kind)?;
    let mount = match Detached::filesystem(device, kind, &options) {
        // Another driver has mounted it with a read-only superblock, which only a reader can join.
        Err(error) if error.errno() == Some(Errno::BUSY) && flags.is_read_only() => {
            options.push(FsOption::flag("ro"));
            return Ok(Detached::filesystem(device, kind, &options)?);
        }
        other => other?,
    };
    let root = mount.open_root()?;
    if may_be_frozen {
        freezing::thaw(id, &root)?;
    }
    if kind == FsType::Ext4
        && disk.allocation() == Allocation::Full
        && let Err(error) = ext4::stop_zeroing_extents(device)
    {
        tracing::warn!(volume = %id, %error, "ext4 may give a few of the image's reserved blocks back to the pool");
    }
    if kind.can_grow_mounted()
        && let Err(error) = repair::ensure_room_to_grow(disk).and_then(|()| grow(id, device, kind, &root))
    {
        // Mounting at the old size is better than failing. An expansion reports the error to its caller.
        tracing::warn!(volume = %id, %error, "the filesystem does not fill its device");
    }
    match disk.restore_allocation() {
        Err(error) if error.kind() == ErrorKind::Exhausted => {
            tracing::warn!(volume = %id, %error, "a part of the image is not reserved");
        }
        other => other?,
    }
    let is_new = was_formatted || disk.is_due(PendingStep::Owner)? || disk.owner().is_given() && is_untouched(&root);
    if is_new || was_checked {
        remove_empty_lost_and_found(&root);
    }
    if is_new {
        // A workload may have made its own filesystem, while it had the volume as a raw device.
        let owner = if was_formatted || is_untouched(&root) { disk.owner_of_new_root() } else { disk.owner() };
        owner.apply(&root)?;
        disk.set_due(PendingStep::Owner, false)?;
    }
    Ok(mount)
}

pub(super) fn renew_identity_if_due(disk: &dyn Disk) -> Result<()> {
    let device = disk.device();
    if disk.is_due(PendingStep::Identity)? && wait_until_free(device)? {
        filesystem::renew_identity(device.file(), &device.path())?;
        device.forget_cache()?;
        disk.set_due(PendingStep::Identity, false)?;
    }
    Ok(())
}

/// A reserved image keeps its blocks, and a sparse one gives those of deleted files back to its pool.
fn option_for_space(disk: &dyn Disk, kind: FsType) -> Option<FsOption> {
    match disk.allocation() {
        Allocation::Full => kind.option_against_holes(),
        Allocation::Sparse => disk.thin().map(|_| "discard"),
    }
    .map(FsOption::flag)
}

/// Cancels any pending format or repair, since the content now belongs to the workload.
pub fn mount_raw(disk: &dyn Disk, flags: &MountFlags) -> Result<Detached> {
    for step in [PendingStep::Format, PendingStep::Repair] {
        if disk.is_due(step)? {
            disk.set_due(step, false)?;
        }
    }
    disk.keep_attached()?;
    if !flags.is_read_only() {
        return device_file(disk.device(), disk.owner());
    }
    let view = LoopDevice::read_only_view(disk.device())?;
    view.pin()?;
    device_file(view.device(), disk.owner())
}

/// A disk that can be unplugged keeps its file in `/dev`. The removal of that file is the only sign that the disk's
/// name may have passed to another.
fn device_file(device: &BlockDevice, owner: Owner) -> Result<Detached> {
    Ok(if owner.is_given() && block_device::serial(device.name()) == Serial::Virtual {
        Detached::device_file(device, owner)?
    } else {
        Detached::bind(device.file().as_fd())?
    })
}

/// Other nodes may be reading the device, so not even the journal is replayed.
fn mount_untouched(id: &VolumeId, device: &BlockDevice, flags: &MountFlags) -> Result<Detached> {
    let reason = "it holds no ext4, xfs or btrfs filesystem, and a reader cannot make one; mount it writable first";
    let kind =
        FsType::detect(device.file())?.ok_or_else(|| Error::Unsuitable { id: id.clone(), reason: reason.into() })?;
    let untouched = ["ro", "norecovery"].map(FsOption::flag);
    Ok(Detached::filesystem(device, kind, &[flags.options(), &untouched].concat())?)
}

pub fn grow_mounted(id: &VolumeId, disk: &dyn Disk, kind: FsType, table: &MountTable) -> Result<()> {
    let device = disk.device();
    if kind.can_grow_mounted() {
        repair::ensure_room_to_grow(disk)?;
        // This uses a new mount, as the workload's may be read-only.
        let grown = grow(id, device, kind, &Detached::once_more(device, kind, table)?.open_root()?);
        // Ext4 zeroes its new inode tables by punching holes, even in a growth that then fails.
        grown.and(disk.restore_allocation())
    } else if ext4::has_room(device)? {
        Err(Error::GrowsAtNextStage(id.clone()))
    } else {
        Ok(())
    }
}

fn grow(id: &VolumeId, device: &BlockDevice, kind: FsType, root: &File) -> Result<()> {
    let least = Size(kind.minimum_grown_bytes());
    match kind.grow(root, device) {
        Err(error) if error.errno() == Some(Errno::INVAL) && device.size()? < least.0 => {
            let reason = format!("{kind} cannot grow to less than {least}; expand the volume to at least that");
            Err(Error::Unsuitable { id: id.clone(), reason })
        }
        other => Ok(other?),
    }
}

/// Returns whether the device is free; tools refuse it if not. A killed tool holds it for a moment, and so may a tool
/// that another call is starting, through an inherited descriptor.
pub(super) fn wait_until_free(device: &BlockDevice) -> Result<bool> {
    Ok(host::wait_briefly(|| Ok(!device.is_held_exclusively()?))?)
}

/// Whether the root is as mkfs left it. Not every disk can keep a note that its owner is still to be set.
fn is_untouched(root: &File) -> bool {
    let is_as_made = root.metadata().is_ok_and(|root| (root.uid(), root.gid(), root.mode() & 0o7777) == (0, 0, 0o755));
    let is_own = |entry: DirEntry| matches!(entry.file_name().to_bytes(), b"." | b".." | b"lost+found");
    is_as_made && Dir::read_from(root).is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(is_own)))
}

/// PostgreSQL and MySQL refuse to initialise a folder that is not empty. `e2fsck` recreates `lost+found` if needed.
fn remove_empty_lost_and_found(root: &File) {
    let _ = rustix::fs::unlinkat(root, "lost+found", AtFlags::REMOVEDIR);
}
