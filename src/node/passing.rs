//! What every read of a device in use has in common: a passing snapshot, and the test for writes.

use rustix::io::Errno;

use crate::host::BlockDevice;
use crate::host::device_mapper::{Mapping, Snapshot};
use crate::host::loop_device::LoopDevice;
use crate::volume::{Result, Size};

/// The least space for what writers overwrite during a passing snapshot, and what it gets beyond twice the data.
const LEAST_BUDGET: u64 = 4 << 20;
const SPARE_BUDGET: u64 = 64 << 20;

/// Takes at most half of `room`, unless that is next to nothing.
pub fn snapshot_budget(data_bytes: u64, device_bytes: u64, room: u64) -> Size {
    let enough = (2 * data_bytes + SPARE_BUDGET).min(device_bytes + LEAST_BUDGET);
    Size(enough.min(room / 2).max(LEAST_BUDGET) / 4096 * 4096)
}

/// `None` if the kernel has no snapshots.
pub fn prepare_snapshot<'a>(
    mapping: &'a Mapping,
    base: &BlockDevice,
    store: &LoopDevice,
) -> Result<Option<Snapshot<'a>>> {
    match mapping.prepare_snapshot(base, store.device()) {
        Err(error) if error.errno() == Some(Errno::INVAL) => {
            tracing::warn!(%error, "reading without a passing snapshot; load the module dm_snapshot");
            Ok(None)
        }
        other => Ok(Some(other?)),
    }
}

pub fn is_unwritten_during(device: &BlockDevice, work: impl FnOnce() -> Result<()>) -> Result<bool> {
    device.flush()?;
    let before = device.changes()?;
    work()?;
    // A write is counted when it completes, so one that is under way must be waited for.
    device.flush()?;
    Ok(device.changes()? == before)
}
