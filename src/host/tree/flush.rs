//! Making a copy durable at the least cost.

use std::fs::File;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use rustix::fs;
use rustix::io::Result;

use crate::host::checked;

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
                let _ = start_writing(file, 0..0);
            }
        });
        write()
    })
}

/// An empty range stands for the rest of the file.
pub fn start_writing(file: &File, range: Range<u64>) -> Result<()> {
    sync_range(file, range, libc::SYNC_FILE_RANGE_WRITE)
}

/// Afterwards a read of the range comes from the disk. It is not durable yet.
pub fn write_and_forget(file: &File, range: Range<u64>) -> Result<()> {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    sync_range(file, range.clone(), flags)?;
    fs::fadvise(file, range.start, NonZeroU64::new(range.end - range.start), fs::Advice::DontNeed)
}

pub(super) fn sync_range(file: &File, range: Range<u64>, flags: u32) -> Result<()> {
    let (offset, length) = (range.start as i64, (range.end - range.start) as i64);
    // SAFETY: the call takes no pointers, and `file` keeps the descriptor open.
    checked(unsafe { libc::sync_file_range(file.as_raw_fd(), offset, length, flags) }).map(drop)
}
