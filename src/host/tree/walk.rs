//! A depth-first walk that needs neither recursion nor a descriptor for each level, and little memory.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use rustix::io::{Errno, Result};

use super::entry::{Entry, Identity, unless_gone};
use super::listing::Listing;

/// The memory for the names of all levels. Each level may take half of what those above it have left.
const LISTING_BYTES: usize = 8 << 20;
const MIN_LISTING_BYTES: usize = 128 << 10;

pub enum Step {
    /// A name in the current directory. The walk goes below it only after [`Walk::enter`].
    Found(OsString),
    /// The directory of this name is finished, and its parent is current again.
    Left(OsString),
}

pub struct Walk {
    root: Entry,
    /// The root comes first.
    levels: Vec<Level>,
    current: Entry,
    /// The level that `current` belongs to: the last, unless that was moved away during the walk.
    depth: usize,
    list: List,
}

/// Lists a folder, if it can in about this many bytes.
type List = fn(&Entry, usize) -> Result<Listing>;

struct Level {
    name: OsString,
    identity: Identity,
    unvisited: Listing,
    /// The bytes that the listings of the levels above take.
    held_above: usize,
}

impl Walk {
    pub fn new(root: Entry) -> Result<Self> {
        Self::with(root, Listing::of)
    }

    /// Visits each directory's names in the order of their bytes. Its memory grows with the largest directory.
    pub fn by_name(root: Entry) -> Result<Self> {
        Self::with(root, |folder, _| Listing::by_name(folder))
    }

    fn with(root: Entry, list: List) -> Result<Self> {
        let levels = vec![Level::list(OsStr::new("."), &root, 0, list)?];
        Ok(Self { current: Entry::open(root.handle.as_fd(), ".")?, root, levels, depth: 0, list })
    }

    pub fn directory(&self) -> BorrowedFd<'_> {
        self.current.handle.as_fd()
    }

    /// Pins an entry of the current directory, if it is still there.
    pub fn open(&self, name: &OsStr) -> Result<Option<Entry>> {
        unless_gone(Entry::open(self.directory(), name))
    }

    pub fn is_mount_point(&self, entry: &Entry) -> bool {
        !entry.shares_mount_with(&self.root)
    }

    pub fn enter(&mut self, name: &OsStr, directory: Entry) -> Result<()> {
        let held = self.levels.last().map_or(0, |level| level.held_above + level.unvisited.held_bytes());
        self.levels.push(Level::list(name, &directory, held, self.list)?);
        self.current = directory;
        self.depth += 1;
        Ok(())
    }

    pub fn step(&mut self) -> Result<Option<Step>> {
        let below_root = self.levels.len() > 1;
        match self.levels.last_mut().map_or(Ok(None), |level| level.unvisited.next(&self.current)) {
            Ok(Some(name)) => return Ok(Some(Step::Found(name))),
            Ok(None) => {}
            // Another machine has removed the directory since its listing began.
            Err(Errno::STALE) if below_root => {}
            Err(errno) => return Err(errno),
        }
        let Some(finished) = self.levels.pop_if(|_| below_root) else { return Ok(None) };
        if self.depth == self.levels.len() {
            self.depth -= 1;
            match Entry::open(self.directory(), "..") {
                Ok(parent) if parent.identity() == self.levels[self.depth].identity => self.current = parent,
                _ => self.retrace()?,
            }
        }
        Ok(Some(Step::Left(finished.name)))
    }

    /// Lets `handle` deal with many of the current directory's names at once. See [`Listing::skip_handled`].
    pub fn skip_handled(&mut self, handle: impl Fn(BorrowedFd, &OsStr) -> bool + Sync) {
        if let Some(level) = self.levels.last_mut() {
            level.unvisited.skip_handled(|name| handle(self.current.handle.as_fd(), name));
        }
    }

    /// After a rename `..` leads somewhere else. This descends from the root again, and skips the levels that moved.
    fn retrace(&mut self) -> Result<()> {
        self.current = Entry::open(self.root.handle.as_fd(), ".")?;
        self.depth = 0;
        for level in &self.levels[1..] {
            let Some(next) = self.open(&level.name)?.filter(|next| next.identity() == level.identity) else { break };
            self.current = next;
            self.depth += 1;
        }
        self.levels[self.depth + 1..].iter_mut().for_each(|level| level.unvisited = Listing::default());
        Ok(())
    }

    /// The names that lead from the root to the current directory.
    pub fn trail(&self) -> impl Iterator<Item = &OsStr> {
        self.levels[1..].iter().map(|level| level.name.as_os_str())
    }

    /// Where an entry is, short enough for an error message.
    pub fn describe(&self, name: impl AsRef<OsStr>) -> PathBuf {
        let omitted = self.trail().count().saturating_sub(6);
        let ellipsis = (omitted > 0).then_some(OsStr::new("..."));
        ellipsis.into_iter().chain(self.trail().skip(omitted)).chain([name.as_ref()]).collect()
    }
}

impl Level {
    fn list(name: &OsStr, directory: &Entry, held_above: usize, list: List) -> Result<Self> {
        let room = (LISTING_BYTES.saturating_sub(held_above) / 2).max(MIN_LISTING_BYTES);
        let unvisited = list(directory, room)?;
        Ok(Self { name: name.to_owned(), identity: directory.identity(), unvisited, held_above })
    }
}
