//! The space that a tree takes up.

use std::os::fd::BorrowedFd;

use super::links::SeenInodes;
use super::{Entry, Step, Walk};
use crate::host::{Context, Result};

/// What lies below a folder, without the folder itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Used {
    pub bytes: u64,
    pub inodes: u64,
}

pub fn used_bytes(folder: BorrowedFd) -> Result<u64> {
    Ok(usage(folder)?.bytes)
}

/// Counts as `du` does: it skips holes, counts hard links once, and counts reflinked blocks in full.
pub fn usage(folder: BorrowedFd) -> Result<Used> {
    let measuring = || "measure the folder".to_owned();
    let mut walk = Entry::open(folder, ".").and_then(Walk::new).doing(measuring)?;
    let (mut used, mut seen) = (Used::default(), SeenInodes::default());
    while let Some(step) = walk.step().doing(measuring)? {
        let Step::Found(name) = step else { continue };
        let Some(entry) = walk.open(&name).doing(measuring)?.filter(|entry| !walk.is_mount_point(entry)) else {
            continue;
        };
        if seen.insert(&entry) {
            used.bytes += entry.used_bytes();
            used.inodes += 1;
        }
        if entry.is_directory() {
            walk.enter(&name, entry).doing(measuring)?;
        }
    }
    Ok(used)
}
