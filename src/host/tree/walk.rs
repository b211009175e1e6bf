//! A depth-first walk that needs neither recursion nor a descriptor for each level.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::Dir;
use rustix::io::Result;

use super::entry::{Entry, Identity, unless_gone};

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
}

struct Level {
    name: OsString,
    identity: Identity,
    unvisited: Vec<OsString>,
}

impl Walk {
    pub fn new(root: Entry) -> Result<Self> {
        let levels = vec![Level::list(OsStr::new("."), &root)?];
        Ok(Self { current: Entry::open(root.handle.as_fd(), ".")?, root, levels, depth: 0 })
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
        self.levels.push(Level::list(name, &directory)?);
        self.current = directory;
        self.depth += 1;
        Ok(())
    }

    pub fn step(&mut self) -> Result<Option<Step>> {
        if let Some(name) = self.levels.last_mut().and_then(|level| level.unvisited.pop()) {
            return Ok(Some(Step::Found(name)));
        }
        let below_root = self.levels.len() > 1;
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

    /// After a rename `..` leads somewhere else. This descends from the root again, and skips the levels that moved.
    fn retrace(&mut self) -> Result<()> {
        self.current = Entry::open(self.root.handle.as_fd(), ".")?;
        self.depth = 0;
        for level in &self.levels[1..] {
            let Some(next) = self.open(&level.name)?.filter(|next| next.identity() == level.identity) else { break };
            self.current = next;
            self.depth += 1;
        }
        self.levels[self.depth + 1..].iter_mut().for_each(|level| level.unvisited.clear());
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
    fn list(name: &OsStr, directory: &Entry) -> Result<Self> {
        let mut found = Vec::new();
        if let Some(opened) = unless_gone(directory.read())? {
            for entry in Dir::new(opened)? {
                let entry = entry?;
                let name = OsStr::from_bytes(entry.file_name().to_bytes());
                if name != "." && name != ".." {
                    found.push((entry.ino(), name.to_owned()));
                }
            }
        }
        // A name that is replaced during the listing can appear twice.
        found.sort_unstable_by(|a, b| a.1.cmp(&b.1));
        found.dedup_by(|a, b| a.1 == b.1);
        // Visiting in inode order reads the disk in order.
        found.sort_unstable_by_key(|(inode, _)| *inode);
        let unvisited = found.into_iter().rev().map(|(_, name)| name).collect();
        Ok(Self { name: name.to_owned(), identity: directory.identity(), unvisited })
    }
}
