//! The entries that have no content to open.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;

use rustix::fs::{self, Dev, FileType, Mode};
use rustix::io::Result;

use super::{Attributes, Entry, Inode};

pub enum Special {
    Symlink(OsString),
    /// A device, a FIFO or a socket, as the attributes say.
    Node(Dev),
}

impl Special {
    pub fn of(entry: &Entry) -> Result<Self> {
        Ok(match entry.kind() {
            FileType::Symlink => {
                Self::Symlink(OsString::from_vec(fs::readlinkat(&entry.handle, "", Vec::new())?.into()))
            }
            _ => Self::Node(fs::makedev(entry.stat.stx_rdev_major, entry.stat.stx_rdev_minor)),
        })
    }

    pub fn make(self, directory: BorrowedFd, name: &OsStr, attributes: &Attributes) -> Result<()> {
        match self {
            Self::Symlink(target) => fs::symlinkat(target, directory, name)?,
            Self::Node(device) => fs::mknodat(directory, name, attributes.kind, Mode::empty(), device)?,
        }
        attributes.apply(Inode::Pinned(Entry::open(directory, name)?.handle.as_fd()))
    }
}
