//! The space that a tree takes up.

use std::collections::HashSet;
use std::os::fd::BorrowedFd;

use super::{Entry, Step, Walk};
use crate::host::{Context, Result};

const BLOCK_BYTES: u64 = 512;

/// Counts as `du` does: it skips holes, counts hard links once, and counts reflinked blocks in full.
pub fn used_bytes(folder: BorrowedFd) -> Result<u64> {
    let measuring = || "measure the folder".to_owned();
    let mut walk = Entry::open(folder, ".").and_then(Walk::new).doing(measuring)?;
    let (mut blocks, mut linked) = (0, HashSet::new());
    while let Some(step) = walk.step().doing(measuring)? {
        let Step::Found(name) = step else { continue };
        let Some(entry) = walk.open(&name).doing(measuring)?.filter(|entry| !walk.is_mount_point(entry)) else {
            continue;
        };
        if entry.is_directory() || entry.stat.stx_nlink == 1 || linked.insert(entry.stat.stx_ino) {
            blocks += entry.stat.stx_blocks;
        }
        if entry.is_directory() {
            walk.enter(&name, entry).doing(measuring)?;
        }
    }
    Ok(blocks * BLOCK_BYTES)
}
