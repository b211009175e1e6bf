//! Locks that other processes respect and that end with their holder.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use rustix::io::Errno;

use super::{Context, Result};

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
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::AGAIN | Errno::ACCESS)) => Ok(None),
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

fn set(file: &File, offset: i64, kind: i32) -> io::Result<()> {
    let range = libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: offset, l_len: 1, l_pid: 0 };
    // SAFETY: F_OFD_SETLK reads one `flock`.
    let result = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const range) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
