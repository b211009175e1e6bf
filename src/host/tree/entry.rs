//! One inode, pinned so that what is examined is also what gets opened.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Statx, StatxFlags};
use rustix::io::{Errno, Result};

use super::{Attributes, Inode};
use crate::host::path_through;

pub struct Entry {
    /// Opened with `O_PATH`, which neither wakes a device nor waits on a FIFO.
    pub handle: OwnedFd,
    pub stat: Statx,
}

/// Tells inodes apart. The birth time is there because inode numbers are reused at once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Identity {
    mount: u64,
    device: (u32, u32),
    inode: u64,
    birth: (i64, u32),
}

impl Entry {
    pub fn open(parent: BorrowedFd, name: impl AsRef<OsStr>) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let handle = fs::openat(parent, name.as_ref(), flags, Mode::empty())?;
        Ok(Self { stat: stat(handle.as_fd())?, handle })
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.stx_mode.into())
    }

    pub fn is_directory(&self) -> bool {
        self.kind() == FileType::Directory
    }

    pub fn mode(&self) -> Mode {
        Mode::from_raw_mode(self.stat.stx_mode.into())
    }

    /// The space that it takes up.
    pub fn used_bytes(&self) -> u64 {
        self.stat.stx_blocks * 512
    }

    pub fn attributes(&self) -> Result<Attributes> {
        Attributes::read(Inode::Pinned(self.handle.as_fd()), self.stat)
    }

    pub fn identity(&self) -> Identity {
        Identity {
            mount: self.stat.stx_mnt_id,
            device: (self.stat.stx_dev_major, self.stat.stx_dev_minor),
            inode: self.stat.stx_ino,
            birth: (self.stat.stx_btime.tv_sec, self.stat.stx_btime.tv_nsec),
        }
    }

    pub fn shares_mount_with(&self, other: &Self) -> bool {
        self.stat.stx_mnt_id == other.stat.stx_mnt_id
    }

    /// Opens a directory or a regular file for reading, and refuses anything else.
    pub fn read(&self) -> Result<OwnedFd> {
        let open = |extra| {
            let flags = OFlags::RDONLY | OFlags::CLOEXEC | extra;
            match self.kind() {
                FileType::Directory => fs::openat(&self.handle, ".", flags, Mode::empty()),
                FileType::RegularFile => fs::open(path_through(&self.handle), flags, Mode::empty()),
                _ => Err(Errno::INVAL),
            }
        };
        // Only the owner and root may ask for `O_NOATIME`.
        open(OFlags::NOATIME).or_else(|errno| if errno == Errno::PERM { open(OFlags::empty()) } else { Err(errno) })
    }
}

pub fn stat(inode: BorrowedFd) -> Result<Statx> {
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID;
    // On a network filesystem, cached attributes would hide what another machine writes.
    let stat = fs::statx(inode, "", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, wanted)?;
    // Without mount ids every mount would look like the same one.
    if stat.stx_mask & StatxFlags::MNT_ID.bits() == 0 { Err(Errno::NOSYS) } else { Ok(stat) }
}

pub fn open_directory(parent: &OwnedFd, name: &OsStr) -> Result<OwnedFd> {
    fs::openat(parent, name, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

/// Fails if the name is taken, even by a symlink.
pub fn create_file(parent: &OwnedFd, name: &OsStr) -> Result<OwnedFd> {
    fs::openat(parent, name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR)
}

pub fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Errno::NOENT) => Ok(None),
        other => other.map(Some),
    }
}
