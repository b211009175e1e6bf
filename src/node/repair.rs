//! Getting an unmounted filesystem ready: replaying its journal, checking it and growing it.
//!
//! A write to a sparse image fails when its pool is full, so none of these starts without room for its writes.

use super::disk::wait_until_free;
use crate::host::filesystem::FsType;
use crate::host::filesystem::ext4::{self, Check};
use crate::host::loop_device::LoopDevice;
use crate::host::mount::{Detached, FsOption};
use crate::host::{BlockDevice, Context};
use crate::volume::{Disk, ErrorKind, PendingStep, Result};

const REPLAY: &str = "replay its journal";
const REPAIR: &str = "repair its filesystem";
const GROW: &str = "grow its filesystem";

/// Returns whether fsck ran for a resize.
pub fn prepare(disk: &dyn Disk, kind: FsType) -> Result<bool> {
    ensure_room_to_replay(disk, kind)?;
    if kind == FsType::Ext4 { prepare_ext4(disk) } else { Ok(false) }
}

/// Fails if a mount would replay a journal that the disk may have no room for.
pub fn ensure_room_to_replay(disk: &dyn Disk, kind: FsType) -> Result<()> {
    let (Some(thin), device) = (disk.thin(), disk.device()) else { return Ok(()) };
    match thin.ensure_room(kind.replay_bytes(device)?, REPLAY) {
        Err(error) if !device.is_held_exclusively()? && needs_replay(device, kind)? => Err(error),
        _ => Ok(()),
    }
}

/// Checks for room for the new metadata. That is enough for growth while mounted, which the filesystem journals.
pub fn ensure_room_to_grow(disk: &dyn Disk) -> Result<()> {
    disk.thin().map_or(Ok(()), |thin| thin.ensure_room(metadata_bytes(disk.device())?, GROW))
}

fn needs_replay(device: &BlockDevice, kind: FsType) -> Result<bool> {
    if let Some(answer) = kind.needs_replay(device)? {
        return Ok(answer);
    }
    // The kernel refuses to mount a device that it cannot write to, if there is a log to replay.
    Ok(mount_read_only(LoopDevice::read_only_view(device)?.device(), kind).is_err())
}

pub fn mount_read_only(device: &BlockDevice, kind: FsType) -> Result<Detached> {
    Ok(Detached::filesystem(device, kind, &[FsOption::flag("ro")])?)
}

/// Mends an interrupted resize or recorded damage, and grows the filesystem if that cannot be done mounted.
fn prepare_ext4(disk: &dyn Disk) -> Result<bool> {
    let device = disk.device();
    let interrupted = disk.is_due(PendingStep::Repair)?;
    if interrupted {
        wait_until_free(device)?;
        with_every_block(disk, REPAIR, || Ok(ext4::check(device, Check::RepairAll)?))??;
        disk.set_due(PendingStep::Repair, false)?;
    }
    // This comes first, as the journal may hold the record of an error.
    if needs_replay(device, FsType::Ext4)? && !device.is_held_exclusively()? {
        replay_ext4(device)?;
    }
    if ext4::has_errors(device)? && !device.is_held_exclusively()? {
        repair_safely(disk)?;
    }
    if FsType::Ext4.can_grow_mounted() || !ext4::has_room(device)? || !wait_until_free(device)? {
        return Ok(interrupted);
    }
    match grow_ext4(disk) {
        // Mounting at the old size is better than failing.
        Err(error) if error.kind() == ErrorKind::Exhausted && !disk.is_due(PendingStep::Repair)? => {
            tracing::warn!(%error, "the filesystem does not fill its device");
            Ok(true)
        }
        other => other.map(|()| true),
    }
}

/// The kernel keeps the journal when a write of the replay fails. `e2fsck` would discard it, and the files with it.
fn replay_ext4(device: &BlockDevice) -> Result<()> {
    drop(mount_read_only(device, FsType::Ext4)?);
    wait_until_free(device)?;
    device.flush()?;
    Ok(device.forget_cache()?)
}

fn repair_safely(disk: &dyn Disk) -> Result<()> {
    let device = disk.device();
    if needs_replay(device, FsType::Ext4)? {
        return Ok(Err(rustix::io::Errno::IO).doing(|| format!("replay the journal on {device}"))?);
    }
    if let Some(thin) = disk.thin() {
        thin.ensure_room(metadata_bytes(device)?, REPAIR)?;
        thin.allocate(&ext4::repair_ranges(device)?, REPAIR)?;
    }
    Ok(ext4::check(device, Check::RepairSafely)?)
}

fn grow_ext4(disk: &dyn Disk) -> Result<()> {
    let device = disk.device();
    ensure_room_to_grow(disk)?;
    repair_safely(disk)?;
    let resized = disk
        .set_due(PendingStep::Repair, true)
        .and_then(|()| with_every_block(disk, GROW, || Ok(ext4::grow_unmounted(device)?)));
    // Only a resize that started and failed leaves something to repair.
    if !matches!(resized, Ok(Err(_))) {
        disk.set_due(PendingStep::Repair, false)?;
    }
    resized?
}

/// Runs a tool that may write anywhere. The outer error means that it did not start. [`PendingStep::Repair`] must be
/// due, so that the blocks are given back after a kill too.
fn with_every_block(disk: &dyn Disk, purpose: &'static str, tool: impl FnOnce() -> Result<()>) -> Result<Result<()>> {
    let Some(thin) = disk.thin() else { return Ok(tool()) };
    let whole = 0..disk.device().size()?;
    let outcome = thin.allocate(&[whole], purpose).map(|()| tool());
    if let Err(error) = disk.device().flush().map_err(Into::into).and_then(|()| thin.release_unwritten()) {
        tracing::warn!(%error, "the image keeps space that it does not use");
    }
    outcome
}

/// A generous measure of the bitmaps, group descriptors and spare superblocks of a filesystem on this device.
fn metadata_bytes(device: &BlockDevice) -> Result<u64> {
    Ok((4 << 20) + device.size()? / 4096)
}
