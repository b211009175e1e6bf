//! Making, finding and removing mounts.

mod detached;
mod flags;
mod reach;
mod table;

use std::io;
use std::path::Path;

pub use detached::{Detached, kernel_is_supported};
pub use flags::{BadFlag, FsOption, MountFlags};
pub use reach::reaches;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
pub use table::{Location, Mount, MountTable};

use super::{Context, Result};

/// Asks only what the kernel already knows, so that a filesystem whose server is gone cannot hang the call.
const WITHOUT_ASKING: AtFlags = AtFlags::SYMLINK_NOFOLLOW.union(AtFlags::STATX_DONT_SYNC).union(AtFlags::NO_AUTOMOUNT);

/// The topmost mount whose mount point is `path`.
pub fn at(path: &Path) -> Result<Option<Mount>> {
    let action = || format!("look for a mount at {path:?}");
    let status = match rustix::fs::statx(CWD, path, WITHOUT_ASKING, StatxFlags::empty()) {
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
        other => other.doing(action)?,
    };
    if !status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
        return Ok(None);
    }
    let mount = MountTable::own()?.get(status.stx_mnt_id).cloned();
    mount.ok_or(io::ErrorKind::NotFound).map(Some).doing(action)
}

/// Never lazy: success means that nothing uses this mount any more.
pub fn unmount(path: &Path) -> Result<()> {
    let attempt = || rustix::mount::unmount(path, UnmountFlags::NOFOLLOW);
    let mut result = Ok(());
    // A passing `statfs`, or a child process between fork and exec, keeps a mount busy for a moment.
    super::wait_briefly(|| {
        result = attempt();
        Ok(result != Err(Errno::BUSY))
    })?;
    result.doing(|| format!("unmount {path:?}"))
}
