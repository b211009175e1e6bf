//! Recognising the later names of inodes that have several.
//!
//! A tree may have millions of them. Filesystems number inodes in runs, so neighbours share one key here.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::{Entry, Walk};

/// Inodes whose numbers differ only in the last six bits. Each btrfs subvolume has its own device and numbers.
#[derive(PartialEq, Eq, Hash)]
struct Run {
    device: (u32, u32),
    number: u64,
}

/// The run and the place within it. A directory has none, since it never has a second name.
fn place(entry: &Entry) -> Option<(Run, u8)> {
    let stat = &entry.stat;
    let run = Run { device: (stat.stx_dev_major, stat.stx_dev_minor), number: stat.stx_ino / 64 };
    (!entry.is_directory()).then_some((run, (stat.stx_ino % 64) as u8))
}

#[derive(Default)]
pub struct SeenInodes(HashMap<Run, u64>);

impl SeenInodes {
    /// Notes the entry, and returns whether its inode is new.
    pub fn insert(&mut self, entry: &Entry) -> bool {
        let Some((run, index)) = place(entry).filter(|_| entry.stat.stx_nlink > 1) else { return true };
        let bits = self.0.entry(run).or_default();
        let is_new = *bits & 1 << index == 0;
        *bits |= 1 << index;
        is_new
    }
}

/// Where a walk first found each inode that has several names.
#[derive(Default)]
pub struct FirstPaths {
    runs: HashMap<Run, Vec<First>>,
    /// The last name of each path, with a zero after it.
    names: Vec<u8>,
    /// Each folder holds the names from its offset up to the next folder's.
    folders: Vec<(usize, PathBuf)>,
}

struct First {
    index: u8,
    birth: u32,
    name: usize,
}

impl FirstPaths {
    /// Notes that `entry` is called `name` in the walk's current directory, unless it has no other name.
    pub fn insert(&mut self, entry: &Entry, walk: &Walk, name: &OsStr) {
        let Some((run, index)) = place(entry).filter(|_| entry.stat.stx_nlink > 1) else { return };
        if !self.folders.last().is_some_and(|(_, folder)| folder.iter().eq(walk.trail())) {
            self.folders.push((self.names.len(), walk.trail().collect()));
        }
        self.runs.entry(run).or_default().push(First { index, birth: birth(entry), name: self.names.len() });
        self.names.extend(name.as_bytes().iter().chain(&[0]));
    }

    /// The path from the walk's root.
    pub fn get(&self, entry: &Entry) -> Option<PathBuf> {
        let (run, index) = place(entry)?;
        let first = self.runs.get(&run)?.iter().find(|first| first.index == index && first.birth == birth(entry))?;
        let name = self.names[first.name..].split(|byte| *byte == 0).next()?;
        let (_, folder) = self.folders[..self.folders.partition_point(|(start, _)| *start <= first.name)].last()?;
        Some(folder.join(OsStr::from_bytes(name)))
    }
}

/// Tells an inode from an earlier one of the same number.
fn birth(entry: &Entry) -> u32 {
    let time = entry.stat.stx_btime;
    (time.tv_sec as u32).wrapping_mul(1_000_000_007).wrapping_add(time.tv_nsec)
}
