//! Making a copy durable at the least cost.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use rustix::fs;
use rustix::io::Result;

/// Up to this many `fsync` calls are preferred to one `syncfs`, which also waits for the data of every other volume.
const FEW: usize = 32;

/// How long written data may wait before the disk gets it.
const WRITE_BACK_EVERY: Duration = Duration::from_millis(10);

pub enum Flush {
    /// Files are synced at the end, when one journal commit covers them all. `None` once there are too many.
    Together(Mutex<Option<Vec<OwnedFd>>>),
    /// The kernel does not pass `syncfs` on to most FUSE servers.
    Each,
}

impl Flush {
    pub fn new(root: BorrowedFd) -> Result<Self> {
        let is_fuse = fs::fstatfs(root)?.f_type == libc::FUSE_SUPER_MAGIC;
        Ok(if is_fuse { Self::Each } else { Self::Together(Mutex::new(Some(Vec::new()))) })
    }

    /// Takes a finished file or directory. Other kinds of entry become durable with their directory.
    pub fn add(&self, finished: OwnedFd) -> Result<()> {
        let Self::Together(waiting) = self else { return fs::fsync(finished) };
        match &mut *waiting.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(few) if few.len() < FEW => few.push(finished),
            many => *many = None,
        }
        Ok(())
    }

    pub fn finish(&self, root: BorrowedFd) -> Result<()> {
        if let Self::Together(waiting) = self {
            match &*waiting.lock().unwrap_or_else(PoisonError::into_inner) {
                Some(few) => few.iter().try_for_each(fs::fsync)?,
                None => fs::syncfs(root)?,
            }
        }
        fs::fsync(root)
    }
}

/// Keeps the disk busy with `file` while `write` fills it, so that little is left for the `fsync` that must follow.
pub fn while_writing_back<T>(file: &File, write: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        let (_writing, ended) = mpsc::channel::<()>();
        // Without the thread, the `fsync` only takes longer.
        let _ = thread::Builder::new().spawn_scoped(scope, move || {
            while ended.recv_timeout(WRITE_BACK_EVERY) == Err(RecvTimeoutError::Timeout) {
                // This must not wait for the writes, or it would consume errors that the `fsync` has to report.
                // SAFETY: the call takes no pointers, and `file` keeps the descriptor open.
                unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
            }
        });
        write()
    })
}
