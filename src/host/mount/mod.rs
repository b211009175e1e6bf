//! Making, finding and removing mounts.

mod detached;
mod entry;
mod flags;
mod index;
mod nested;
mod reach;
mod statmount;
mod table;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

pub use detached::{Detached, kernel_is_supported};
pub use entry::{Location, Mount};
pub use flags::{BadFlag, FsOption, MountFlags};
pub use reach::reaches;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
pub use table::MountTable;

use super::{Context, Result, files};

/// Asks only what the kernel already knows, so that a filesystem whose server is gone cannot hang the call.
const CACHED_ONLY: AtFlags = AtFlags::SYMLINK_NOFOLLOW.union(AtFlags::STATX_DONT_SYNC).union(AtFlags::NO_AUTOMOUNT);

/// The folder that the mount at `point` hides.
pub fn open_covered(point: &Path) -> Option<fs::File> {
    // A bind mount leaves out the mounts below its source.
    let parent = Detached::bind(fs::File::open(point.parent()?).ok()?.as_fd()).ok()?.open_root().ok()?;
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat(parent, point.file_name()?, flags, Mode::empty()).ok().map(fs::File::from)
}

/// The topmost mount whose mount point is `path`.
pub fn at(path: &Path) -> Result<Option<Mount>> {
    let action = || format!("look for a mount at {path:?}");
    let status = match rustix::fs::statx(CWD, path, CACHED_ONLY, StatxFlags::empty()) {
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
        Err(Errno::IO | Errno::NOTCONN | Errno::STALE) => return on_failed_filesystem(path),
        other => other.doing(action)?,
    };
    if !status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
        return Ok(None);
    }
    // This resolves the path again, so the id is compared in case it was unmounted meanwhile.
    if let Some(mount) = statmount::holding(CWD, path).filter(|mount| mount.id == status.stx_mnt_id) {
        return Ok(Some(mount));
    }
    let mount = MountTable::own()?.get(status.stx_mnt_id).cloned();
    mount.ok_or(io::ErrorKind::NotFound).map(Some).doing(action)
}

/// Like [`at`], for a filesystem that refuses even `statx`, as XFS does after an error. It must still be unmounted.
fn on_failed_filesystem(path: &Path) -> Result<Option<Mount>> {
    let inspect = || -> io::Result<(u64, PathBuf)> {
        let place = rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        let details = fs::read_to_string(format!("/proc/self/fdinfo/{}", place.as_raw_fd()))?;
        let id = details.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
        Ok((id.ok_or(io::ErrorKind::InvalidData)?, fs::read_link(files::path_through(&place))?))
    };
    let (id, real_path) = inspect().doing(|| format!("look for a mount at {path:?}"))?;
    Ok(MountTable::own()?.get(id).filter(|mount| mount.point == real_path).cloned())
}

pub fn id_holding(file: BorrowedFd<'_>) -> Result<u64> {
    let status = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID);
    Ok(status.doing(|| "find the mount that holds a file".into())?.stx_mnt_id)
}

/// The unmount is never lazy, so success means that nothing uses this mount any more. Mounts inside it are detached.
pub fn unmount(path: &Path) -> Result<()> {
    let mut result = rustix::mount::unmount(path, UnmountFlags::NOFOLLOW);
    if result != Err(Errno::BUSY) {
        return result.doing(|| format!("unmount {path:?}"));
    }
    nested::detach_all_inside(path)?;
    // A passing `statfs`, or a child process between fork and exec, keeps a mount busy for a moment.
    super::wait_briefly(|| {
        result = rustix::mount::unmount(path, UnmountFlags::NOFOLLOW);
        Ok(result != Err(Errno::BUSY))
    })?;
    result.doing(|| format!("unmount {path:?}"))
}

/// Takes the mount out of the table at once, whatever still uses it.
pub fn detach(path: &Path) -> Result<()> {
    rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).doing(|| format!("unmount {path:?}"))
}
