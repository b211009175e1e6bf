//! Copying a tree with all that a workload can see of it.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, mem, thread};

use rustix::fs::{self, AtFlags, FileType, Mode};

use super::entry::{create_file, open_directory, unless_gone};
use super::workers::{CopyWorkers, Job};
use super::{
    Attributes, Entry, Fingerprint, FirstPaths, Flush, Inode, Neighbours, Special, Step, Walk, drop_acls,
    times_show_mapped_writes,
};
use crate::host::{Context, Progress, Result};

/// The empty folder that a new ext4 filesystem comes with.
const LOST_AND_FOUND: &str = "lost+found";

/// Like [`copy_reporting`], for a copy beside other volumes that nobody watches.
pub fn copy(source: BorrowedFd, destination: BorrowedFd) -> Result<Fingerprint> {
    copy_reporting(source, destination, Neighbours::Some, &Progress::default())
}

/// Copies the contents and attributes of `source` into `destination`, durably. That is an empty directory, or the root
/// of a new filesystem.
///
/// `source` may be in use: entries that vanish are skipped, and the copy is of one instant if the result equals a
/// [`fingerprint`](super::fingerprint) taken afterwards. Mount points are copied empty. Nothing else may write to
/// `destination`.
///
/// `progress` advances by the bytes that [`usage`](super::usage) counts. Cancelling it fails the copy with `ECANCELED`.
pub fn copy_reporting(
    source: BorrowedFd,
    destination: BorrowedFd,
    neighbours: Neighbours,
    progress: &Progress,
) -> Result<Fingerprint> {
    let starting = || "start copying the folder".to_owned();
    let flush = Flush::new(destination).doing(starting)?;
    let mut copy = TreeCopy::start(source, destination, &flush, progress).doing(starting)?;
    thread::scope(|scope| {
        let mut workers = CopyWorkers::new(scope, &flush, neighbours, progress);
        while let Some(step) = copy.source.step().doing(|| format!("list {:?}", copy.source.describe(".")))? {
            let (result, name) = match step {
                Step::Found(name) => (copy.entry(&name), name),
                Step::Left(name) => (copy.leave_directory().map(|()| None), name),
            };
            if let Some(job) = result.doing(|| format!("copy {:?}", copy.source.describe(&name)))? {
                workers.add(job)?;
            }
        }
        workers.finish()
    })?;
    copy.finish().doing(|| "finish copying the folder".to_owned())
}

struct TreeCopy<'fd> {
    source: Walk,
    root: BorrowedFd<'fd>,
    /// The counterpart of the walk's current directory.
    directory: OwnedFd,
    /// The attributes of unfinished directories. They are applied last, so no entry inherits an ACL or disturbs a time.
    postponed: Vec<Attributes>,
    /// Where each inode with several names was first copied to.
    linked: FirstPaths,
    flush: &'fd Flush,
    progress: &'fd Progress,
    fingerprint: Fingerprint,
    /// See [`Job::digests`].
    digests: Option<Arc<AtomicU64>>,
}

impl<'fd> TreeCopy<'fd> {
    fn start(
        source: BorrowedFd,
        root: BorrowedFd<'fd>,
        flush: &'fd Flush,
        progress: &'fd Progress,
    ) -> io::Result<Self> {
        let mut top = Entry::open(source, ".")?;
        let mut fingerprint = Fingerprint::default();
        fingerprint.add_settled(&mut top)?;
        drop_acls(root)?;
        Ok(Self {
            postponed: vec![Attributes::read(Inode::Open(source), top.stat)?],
            source: Walk::new(top)?,
            root,
            directory: root.try_clone_to_owned()?,
            linked: FirstPaths::default(),
            flush,
            progress,
            fingerprint,
            digests: (!times_show_mapped_writes(source)?).then(Arc::default),
        })
    }

    /// Creates the entry, so a directory is complete when the walk leaves it. Returns the job of filling a file.
    fn entry(&mut self, name: &OsStr) -> io::Result<Option<Job>> {
        self.progress.advance(0)?;
        let Some(mut entry) = self.source.open(name)? else { return Ok(None) };
        if name == LOST_AND_FOUND && self.source.trail().next().is_none() {
            unless_gone(fs::unlinkat(self.root, name, AtFlags::REMOVEDIR))?;
        }
        if self.source.is_mount_point(&entry) {
            return self.mount_point(name, &entry).map(|()| None);
        }
        self.fingerprint.add_settled(&mut entry)?;
        if let Some(first) = self.linked.get(&entry) {
            return self.link(&first, name).map(|()| None);
        }
        if entry.kind() != FileType::RegularFile {
            self.progress.advance(entry.used_bytes())?;
        }
        let job = match entry.kind() {
            FileType::Directory => return self.enter_directory(name, entry).map(|()| None),
            FileType::RegularFile => {
                // A network filesystem cannot reopen a file that was deleted after it was pinned.
                let Some(file) = unless_gone(entry.read())? else { return Ok(None) };
                let copy = create_file(&self.directory, name)?.into();
                let (path, digests) = (self.source.describe(name), self.digests.clone());
                Some(Job { source: file.into(), copy, stat: entry.stat, used_bytes: entry.used_bytes(), path, digests })
            }
            _ => self.special(name, &entry).map(|()| None)?,
        };
        self.linked.insert(&entry, &self.source, name);
        Ok(job)
    }

    fn enter_directory(&mut self, name: &OsStr, entry: Entry) -> io::Result<()> {
        self.postponed.push(entry.attributes()?);
        self.directory = self.create_directory(name)?;
        Ok(self.source.enter(name, entry)?)
    }

    fn leave_directory(&mut self) -> io::Result<()> {
        let parent = open_directory(&self.directory, "..".as_ref())?;
        self.apply_postponed()?;
        Ok(self.flush.add(mem::replace(&mut self.directory, parent))?)
    }

    fn apply_postponed(&mut self) -> rustix::io::Result<()> {
        self.postponed.pop().map_or(Ok(()), |attributes| attributes.apply(Inode::Open(self.directory.as_fd())))
    }

    /// A symlink, FIFO, socket or device.
    fn special(&self, name: &OsStr, entry: &Entry) -> rustix::io::Result<()> {
        Special::of(entry)?.make(self.directory.as_fd(), name, &entry.attributes()?)
    }

    fn mount_point(&mut self, name: &OsStr, entry: &Entry) -> io::Result<()> {
        let empty =
            if entry.is_directory() { self.create_directory(name)? } else { create_file(&self.directory, name)? };
        Attributes::basic(entry.stat).apply(Inode::Open(empty.as_fd()))?;
        Ok(self.flush.add(empty)?)
    }

    /// Goes one name at a time, because the whole path may be longer than the kernel accepts.
    fn link(&self, first: &Path, name: &OsStr) -> io::Result<()> {
        let mut folders = first.iter();
        let first_name = folders.next_back().unwrap_or_default();
        let folder = folders.try_fold(self.root.try_clone_to_owned()?, |parent, name| open_directory(&parent, name))?;
        Ok(fs::linkat(folder, first_name, &self.directory, name, AtFlags::empty())?)
    }

    fn create_directory(&self, name: &OsStr) -> rustix::io::Result<OwnedFd> {
        fs::mkdirat(&self.directory, name, Mode::RWXU)?;
        open_directory(&self.directory, name)
    }

    fn finish(mut self) -> io::Result<Fingerprint> {
        self.apply_postponed()?;
        self.flush.finish(self.root)?;
        self.fingerprint.add_contents(self.digests.map_or(0, |sum| sum.load(Ordering::Relaxed)));
        Ok(self.fingerprint)
    }
}
