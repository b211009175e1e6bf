//! Making a copied tree durable at the least cost.

use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs;
use rustix::io::Result;

/// Up to this many `fsync` calls are preferred to one `syncfs`, which also waits for the data of every other volume.
const FEW: usize = 32;
const FUSE_SUPER_MAGIC: fs::FsWord = 0x6573_5546;

pub enum Flush {
    /// Synced together at the end, when the first journal commit covers the rest.
    Few(Vec<OwnedFd>),
    Filesystem,
    /// The kernel does not pass `syncfs` on to most FUSE servers.
    Each,
}

impl Flush {
    pub fn new(root: BorrowedFd) -> Result<Self> {
        Ok(if fs::fstatfs(root)?.f_type == FUSE_SUPER_MAGIC { Self::Each } else { Self::Few(Vec::new()) })
    }

    /// Takes a finished file or directory. Other kinds of entry become durable with their directory.
    pub fn add(&mut self, finished: OwnedFd) -> Result<()> {
        match self {
            Self::Few(waiting) if waiting.len() < FEW => waiting.push(finished),
            Self::Few(_) | Self::Filesystem => *self = Self::Filesystem,
            Self::Each => fs::fsync(finished)?,
        }
        Ok(())
    }

    pub fn finish(self, root: BorrowedFd) -> Result<()> {
        match self {
            Self::Few(waiting) => waiting.into_iter().try_for_each(fs::fsync)?,
            Self::Filesystem => fs::syncfs(root)?,
            Self::Each => {}
        }
        fs::fsync(root)
    }
}
