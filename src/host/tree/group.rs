//! Giving a tree to a group, as the kubelet does for a pod's `fsGroup`.

use std::os::fd::BorrowedFd;

use rustix::fs::{self, AtFlags, FileType, Gid, Mode};
use rustix::io::{self, Errno};

use super::{Entry, Step, Walk};
use crate::host::{Context, Result, path_through};

const FOR_FILES: Mode = Mode::from_raw_mode(0o660);
/// The setgid bit hands the group on to what is made in the folder.
const FOR_FOLDERS: Mode = Mode::from_raw_mode(0o2770);

/// Lets `group` read and write everything in the folder. The folder itself changes last, so one that has the group
/// already needs no walk. Returns how many entries the filesystem refused to change.
pub fn share_with_group(folder: BorrowedFd, group: u32) -> Result<usize> {
    let action = || format!("give the volume to the group {group}");
    let root = || Entry::open(folder, ".").doing(action);
    if is_shared(&root()?, group) {
        return Ok(0);
    }
    let (mut walk, mut refused) = (Walk::new(root()?).doing(action)?, 0);
    let mut count = |outcome| match outcome {
        Err(Errno::PERM | Errno::ACCESS | Errno::NOTSUP) => {
            refused += 1;
            Ok(())
        }
        // Another node has removed the entry meanwhile.
        Err(Errno::NOENT | Errno::STALE) => Ok(()),
        other => other.doing(action),
    };
    while let Some(step) = walk.step().doing(action)? {
        let Step::Found(name) = step else { continue };
        match walk.open(&name) {
            Ok(Some(entry)) if !walk.is_mount_point(&entry) => {
                count(share(&entry, group))?;
                if entry.is_directory() {
                    count(walk.enter(&name, entry))?;
                }
            }
            other => count(other.map(drop))?,
        }
    }
    count(share(&root()?, group))?;
    Ok(refused)
}

fn wanted_mode(entry: &Entry) -> Mode {
    entry.mode() | if entry.is_directory() { FOR_FOLDERS } else { FOR_FILES }
}

fn is_shared(entry: &Entry, group: u32) -> bool {
    entry.stat.stx_gid == group && wanted_mode(entry) == entry.mode()
}

fn share(entry: &Entry, group: u32) -> io::Result<()> {
    if is_shared(entry, group) {
        return Ok(());
    }
    fs::chownat(&entry.handle, "", None, Some(Gid::from_raw(group)), AtFlags::EMPTY_PATH)?;
    if entry.kind() == FileType::Symlink { Ok(()) } else { fs::chmod(path_through(&entry.handle), wanted_mode(entry)) }
}
