//! The space that a tree takes up.

use std::collections::HashSet;
use std::os::fd::BorrowedFd;

use rustix::fs::FileType;

use super::entry::Entry;
use super::walk::{Step, Walk};
use crate::host::{Context, Result};

const BLOCK_BYTES: u64 = 512;

/// As `du` counts: holes not at all, a file with several names once, and blocks that a reflink shares in full.
pub fn used_bytes(folder: BorrowedFd) -> Result<u64> {
    let measuring = || "measure the folder".to_owned();
    let mut walk = Entry::open(folder, ".").and_then(Walk::new).doing(measuring)?;
    let (mut blocks, mut linked) = (0, HashSet::new());
    while let Some(step) = walk.step().doing(measuring)? {
        let Step::Found(name) = step else { continue };
        let Some(entry) = walk.open(&name).doing(measuring)?.filter(|entry| !walk.is_mount_point(entry)) else {
            continue;
        };
        let is_folder = entry.kind() == FileType::Directory;
        if is_folder || entry.stat.stx_nlink == 1 || linked.insert(entry.stat.stx_ino) {
            blocks += entry.stat.stx_blocks;
        }
        if is_folder {
            walk.enter(&name, entry).doing(measuring)?;
        }
    }
    Ok(blocks * BLOCK_BYTES)
}
