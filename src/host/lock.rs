//! Locks that other processes respect and that end with their holder.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use super::mount::Mount;
use super::{Context, Result, checked};

/// The mount options by which NFS, SMB, Lustre, GFS2 and OCFS2 keep locks to one machine.
const LOCAL_LOCK_OPTIONS: [&str; 7] =
    ["nolock", "local_lock=all", "local_lock=flock", "local_lock=posix", "nobrl", "localflock", "localflocks"];

#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    Shared,
    Exclusive,
}

/// A lock on one byte of a file. One file thus serves any number of locks, and none needs cleaning up. The lock
/// belongs to the open file, so threads of one process exclude each other too.
pub struct ByteLock {
    file: File,
    offset: i64,
}

impl ByteLock {
    /// `None` when someone else holds it.
    pub fn try_take(file: File, offset: i64, sharing: Sharing) -> Result<Option<Self>> {
        let kind = if sharing == Sharing::Shared { libc::F_RDLCK } else { libc::F_WRLCK };
        match set(&file, offset, kind) {
            Err(errno) if is_contended(errno) => Ok(None),
            other => other.map(|()| Some(Self { file, offset })).doing(|| "take a lock in the pool".into()),
        }
    }
}

impl Drop for ByteLock {
    fn drop(&mut self) {
        // Closing the file releases the lock as well, but a network filesystem learns of that only later.
        let _ = set(&self.file, self.offset, libc::F_UNLCK);
    }
}

/// Creates `probe` to test whether `flock` and byte locks on its filesystem hold against other machines. Some
/// filesystems refuse locks, some grant them all, and some silently keep them to one machine.
pub fn reach_other_machines(probe: &Path) -> Result<bool> {
    let open = || File::options().read(true).write(true).create(true).truncate(false).open(probe);
    let (first, second) = open().and_then(|first| Ok((first, open()?))).doing(|| format!("create {probe:?}"))?;
    let mount = Mount::holding(first.as_fd())?;
    if mount.filesystem == "9p" || mount.has_any_option(&LOCAL_LOCK_OPTIONS) {
        return Ok(false);
    }
    // If a FUSE server has no locks, the kernel keeps them locally, and only then lists them in fdinfo.
    let stayed_here = || -> io::Result<bool> {
        Ok(mount.is_fuse() && fs::read_to_string(format!("/proc/self/fdinfo/{}", first.as_raw_fd()))?.contains("lock:"))
    };
    let excludes = |take: fn(&File) -> rustix::io::Result<()>| -> io::Result<bool> {
        take(&first)?;
        Ok(!stayed_here()? && take(&second).is_err_and(is_contended))
    };
    let test = || -> io::Result<bool> {
        let flock_excludes = excludes(|file| flock(file, FlockOperation::NonBlockingLockExclusive))?;
        // Some filesystems build one kind of lock from the other.
        first.unlock()?;
        Ok(flock_excludes && excludes(|file| set(file, 0, libc::F_WRLCK))?)
    };
    match test().doing(|| format!("test locks on {probe:?}")) {
        Err(error) if matches!(error.errno(), Some(Errno::NOLCK | Errno::NOSYS | Errno::OPNOTSUPP | Errno::INVAL)) => {
            Ok(false)
        }
        other => other,
    }
}

fn is_contended(errno: Errno) -> bool {
    matches!(errno, Errno::AGAIN | Errno::ACCESS)
}

fn set(file: &File, offset: i64, kind: i32) -> rustix::io::Result<()> {
    let range = libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: offset, l_len: 1, l_pid: 0 };
    // SAFETY: F_OFD_SETLK reads one `flock`.
    checked(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const range) }).map(drop)
}
