//! The names in one folder, of which only a part is in memory at a time.
//!
//! A large folder is read once for each part, and a hash of the name says which part an entry is in. Reading on from
//! the last position would be cheaper. But it needs an open descriptor for each level, gives a name twice if that is
//! replaced meanwhile, and never ends while a workload adds files faster than they are copied.

use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;
use std::{mem, thread};

use rustix::fs::RawDir;
use rustix::io::{Errno, Result};

use super::entry::{Entry, unless_gone};

/// No folder is read more often than this. Beyond it the parts grow, so that the time stays linear.
const MAX_PARTS: usize = 32;

const READ_BYTES: usize = 32 << 10;

/// Starting a thread costs as much as removing a few files, so each must have this many names to work on.
const NAMES_FOR_A_THREAD: usize = 64;
const MAX_THREADS: usize = 4;

/// Gives no name twice, and every name that stays in the folder meanwhile.
#[derive(Default)]
pub struct Listing {
    /// The names of the current part, end to end.
    text: Vec<u8>,
    /// The next comes last.
    unvisited: Vec<Name>,
    /// Whether the current part is still to be offered by [`Self::skip_handled`].
    is_new: bool,
    /// The parts that are still to be read. Its end is the number of parts.
    unread: Range<u64>,
    /// It is random, so that a workload cannot choose names that all fall in one part.
    hasher: RandomState,
}

struct Name {
    inode: u64,
    start: u32,
    end: u32,
}

impl Name {
    fn within<'a>(&self, text: &'a [u8]) -> &'a [u8] {
        &text[self.start as usize..self.end as usize]
    }
}

impl Listing {
    /// `room` is the bytes that one part should take.
    pub fn of(folder: &Entry, room: usize) -> Result<Self> {
        let (mut listing, mut needed) = (Self::default(), 0);
        read(folder, |inode, name| {
            needed += size_of::<Name>() + name.len();
            if needed <= room { listing.push(inode, name) } else { Ok(()) }
        })?;
        if needed <= room {
            listing.sort();
        } else {
            listing.unvisited.clear();
            listing.unread = 0..needed.div_ceil(room).min(MAX_PARTS) as u64;
        }
        Ok(listing)
    }

    /// Gives the names in the order of their bytes, and so holds all of them at once.
    pub fn by_name(folder: &Entry) -> Result<Self> {
        let mut listing = Self::of(folder, usize::MAX)?;
        listing.unvisited.sort_unstable_by_key(|name| std::cmp::Reverse(name.within(&listing.text)));
        Ok(listing)
    }

    /// `folder` must be the one that this listing is of.
    pub fn next(&mut self, folder: &Entry) -> Result<Option<OsString>> {
        while self.unvisited.is_empty() {
            let Some(part) = self.unread.next() else { return Ok(None) };
            self.text.clear();
            read(folder, |inode, name| {
                if self.hasher.hash_one(name) % self.unread.end == part { self.push(inode, name) } else { Ok(()) }
            })?;
            self.sort();
        }
        Ok(self.unvisited.pop().map(|name| OsStr::from_bytes(name.within(&self.text)).to_owned()))
    }

    /// Offers the rest of the current part to `handle` on several threads, and skips the names for which it returns
    /// true. It does so once for each part, and not at all for a small one.
    pub fn skip_handled(&mut self, handle: impl Fn(&OsStr) -> bool + Sync) {
        let threads = (self.unvisited.len() / NAMES_FOR_A_THREAD).min(MAX_THREADS);
        if !mem::take(&mut self.is_new) || threads < 2 {
            return;
        }
        let shares = Mutex::new(self.unvisited.rchunks_mut(NAMES_FOR_A_THREAD / 2));
        let work = || {
            while let Some(share) = shares.lock().ok().and_then(|mut shares| shares.next()) {
                for name in share.iter_mut().rev().filter(|name| handle(OsStr::from_bytes(name.within(&self.text)))) {
                    name.end = name.start;
                }
            }
        };
        thread::scope(|scope| {
            // Without the other threads it only takes longer.
            (1..threads).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, work)));
            work();
        });
        self.unvisited.retain(|name| name.start < name.end);
    }

    pub fn held_bytes(&self) -> usize {
        self.text.capacity() + self.unvisited.capacity() * size_of::<Name>()
    }

    fn push(&mut self, inode: u64, name: &[u8]) -> Result<()> {
        let offset = |at: usize| u32::try_from(at).map_err(|_| Errno::NOMEM);
        let (start, end) = (offset(self.text.len())?, offset(self.text.len() + name.len())?);
        self.text.extend_from_slice(name);
        self.unvisited.push(Name { inode, start, end });
        Ok(())
    }

    fn sort(&mut self) {
        self.is_new = true;
        let text = &self.text;
        // A name that is replaced during the listing can appear twice.
        self.unvisited.sort_unstable_by_key(|name| name.within(text));
        self.unvisited.dedup_by_key(|name| name.within(text));
        // Visiting in inode order reads the disk in order.
        self.unvisited.sort_unstable_by_key(|name| u64::MAX - name.inode);
    }
}

/// Calls `found` with each entry's inode and name. A folder that was removed has none.
fn read(folder: &Entry, mut found: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
    let Some(opened) = unless_gone(folder.read())? else { return Ok(()) };
    let mut buffer = Vec::with_capacity(READ_BYTES);
    let mut entries = RawDir::new(opened, buffer.spare_capacity_mut());
    while let Some(entry) = entries.next() {
        match entry {
            Ok(entry) => match entry.file_name().to_bytes() {
                b"." | b".." => {}
                name => found(entry.ino(), name)?,
            },
            Err(Errno::INTR) => {}
            Err(Errno::NOENT) => break,
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}
