//! Telling whether a tree changed while it was copied.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, SystemTime};

use rustix::fs::{FileType, Statx};

use super::entry::{self, unless_gone};
use super::flush::sync_range;
use super::links::SeenInodes;
use super::{Digest, Entry, Step, Walk, times_show_mapped_writes};
use crate::host::{Context, Progress, Result};

/// Twice the longest tick of the clock that the kernel stamps files with.
pub const TIMESTAMP_GRAIN: Duration = Duration::from_millis(20);

/// A digest of every entry's inode, change time and size, in any order, and of its contents where the times do not
/// show every write. Comparable within one process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint(u64);

impl Fingerprint {
    /// Before Linux 6.13, two changes within one clock tick get the same change time. So if the entry has just changed,
    /// this waits for the tick to end before adding it, and its next change then shows.
    pub fn add_settled(&mut self, entry: &mut Entry) -> io::Result<()> {
        let (seconds, nanoseconds) = changed_at(&entry.stat);
        let changed = Duration::new(seconds.unsigned_abs(), nanoseconds);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        if let Some(rest) = TIMESTAMP_GRAIN.checked_sub(now.abs_diff(changed)) {
            std::thread::sleep(rest);
            let settled = entry::stat(entry.handle.as_fd())?;
            // If it has changed again, the older time stays and the fingerprints differ.
            if changed_at(&settled) == changed_at(&entry.stat) {
                entry.stat = settled;
            }
        }
        self.add(&entry.stat);
        Ok(())
    }

    fn add(&mut self, stat: &Statx) {
        let mut hasher = DefaultHasher::new();
        (stat.stx_ino, changed_at(stat), stat.stx_size).hash(&mut hasher);
        self.add_contents(hasher.finish());
    }

    pub fn add_contents(&mut self, digest: u64) {
        self.0 = self.0.wrapping_add(digest);
    }
}

/// Equals what [`copy_reporting`](super::copy_reporting) returned if no entry has changed since it was read.
pub fn fingerprint(source: BorrowedFd) -> Result<Fingerprint> {
    let examining = || "examine the folder".to_owned();
    let root = Entry::open(source, ".").doing(examining)?;
    let mut fingerprint = Fingerprint::default();
    fingerprint.add(&root.stat);
    let mut walk = Walk::new(root).doing(examining)?;
    let (reads_contents, mut seen) = (!times_show_mapped_writes(source).doing(examining)?, SeenInodes::default());
    while let Some(step) = walk.step().doing(examining)? {
        let Step::Found(name) = step else { continue };
        let found = walk.open(&name).doing(|| format!("examine {:?}", walk.describe(&name)))?;
        let Some(entry) = found.filter(|entry| !walk.is_mount_point(entry)) else { continue };
        fingerprint.add(&entry.stat);
        if entry.is_directory() {
            walk.enter(&name, entry).doing(|| format!("list {:?}", walk.describe(&name)))?;
        } else if reads_contents && seen.insert(&entry) {
            fingerprint.add_contents(digest_of(&entry).doing(|| format!("read {:?}", walk.describe(&name)))?);
        }
    }
    Ok(fingerprint)
}

/// Zero for an entry with no contents.
fn digest_of(entry: &Entry) -> io::Result<u64> {
    if entry.kind() != FileType::RegularFile || entry.stat.stx_size == 0 {
        return Ok(0);
    }
    let Some(file) = unless_gone(entry.read())? else { return Ok(0) };
    Digest::of(&file.into(), entry.stat.stx_ino, entry.stat.stx_size, &Progress::default())
}

/// The result changes whenever the file is written to.
pub fn fingerprint_of_file(file: &File) -> Result<Fingerprint> {
    let examine = || -> io::Result<_> {
        let mut entry = Entry { stat: entry::stat(file.as_fd())?, handle: file.try_clone()?.into() };
        let mut fingerprint = Fingerprint::default();
        fingerprint.add_settled(&mut entry).map(|()| fingerprint)
    };
    examine().doing(|| "examine the file".to_owned())
}

/// A store into a mapped page moves the change time only if the page was clean. Starts writing the file's dirty pages
/// back, so that the next store shows.
pub fn expose_mapped_writes(file: &File) -> io::Result<()> {
    Ok(sync_range(file, 0..0, libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE)?)
}

fn changed_at(stat: &Statx) -> (i64, u32) {
    (stat.stx_ctime.tv_sec, stat.stx_ctime.tv_nsec)
}
