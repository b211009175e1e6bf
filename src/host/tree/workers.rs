//! Filling the files of a copy on several threads, while the walk goes on.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::mpsc::{self, SyncSender, TrySendError};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::{io, mem, panic};

use rustix::fs::Statx;

use super::contents::{Copier, Neighbours};
use super::{Attributes, Digest, Flush, Inode, expose_mapped_writes};
use crate::host::{Context, Progress, Result, path_through};

/// Waking a thread costs as much as filling a small file, so they are handed over this many at a time.
const BATCH: usize = 16;

/// Batches that wait for one helper.
const BACKLOG: usize = 2;

/// All copies share this limit, which bounds their descriptors. One walk cannot keep more helpers busy.
const MAX_HELPERS: usize = 3;
static HELPERS: AtomicUsize = AtomicUsize::new(0);

/// The walk's own thread, and any helper threads that are available.
pub struct CopyWorkers<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    flush: &'env Flush,
    neighbours: Neighbours,
    progress: &'env Progress,
    copier: Copier,
    files_seen: usize,
    batch: Vec<Job>,
    helpers: Vec<Helper<'scope>>,
}

struct Helper<'scope> {
    inbox: SyncSender<Vec<Job>>,
    thread: ScopedJoinHandle<'scope, Result<()>>,
}

impl<'scope, 'env> CopyWorkers<'scope, 'env> {
    pub fn new(
        scope: &'scope Scope<'scope, 'env>,
        flush: &'env Flush,
        neighbours: Neighbours,
        progress: &'env Progress,
    ) -> Self {
        let copier = Copier::with(neighbours);
        Self { scope, flush, neighbours, progress, copier, files_seen: 0, batch: Vec::new(), helpers: Vec::new() }
    }

    /// The error may be that of an earlier job.
    pub fn add(&mut self, job: Job) -> Result<()> {
        self.files_seen += 1;
        if self.files_seen == BATCH {
            let spare_cores = thread::available_parallelism().map_or(0, |cores| cores.get() - 1);
            self.helpers = (0..spare_cores).map_while(|_| self.spawn()).collect();
        }
        self.batch.push(job);
        if self.batch.len() == BATCH || self.helpers.is_empty() { self.hand_over() } else { Ok(()) }
    }

    /// Returns once every job is done.
    pub fn finish(mut self) -> Result<()> {
        self.work()?;
        self.helpers.into_iter().try_for_each(Helper::finish)
    }

    fn spawn(&self) -> Option<Helper<'scope>> {
        let (slot, flush, neighbours, progress) = (Slot::take()?, self.flush, self.neighbours, self.progress);
        let (inbox, batches) = mpsc::sync_channel::<Vec<Job>>(BACKLOG);
        let work = move || {
            let (_slot, mut copier) = (slot, Copier::with(neighbours));
            batches.into_iter().flatten().try_for_each(|job| job.run(&mut copier, flush, progress))
        };
        Some(Helper { inbox, thread: thread::Builder::new().spawn_scoped(self.scope, work).ok()? })
    }

    fn hand_over(&mut self) -> Result<()> {
        for index in 0..self.helpers.len() {
            match self.helpers[index].inbox.try_send(mem::take(&mut self.batch)) {
                Ok(()) => return Ok(()),
                Err(TrySendError::Full(batch)) => self.batch = batch,
                Err(TrySendError::Disconnected(batch)) => {
                    self.batch = batch;
                    self.helpers.remove(index).finish()?;
                    break;
                }
            }
        }
        self.work()
    }

    fn work(&mut self) -> Result<()> {
        self.batch.drain(..).try_for_each(|job| job.run(&mut self.copier, self.flush, self.progress))
    }
}

impl Helper<'_> {
    fn finish(self) -> Result<()> {
        drop(self.inbox);
        self.thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    }
}

/// One of the [`MAX_HELPERS`].
struct Slot;

impl Slot {
    fn take() -> Option<Self> {
        let one_more = |taken| (taken < MAX_HELPERS).then_some(taken + 1);
        HELPERS.try_update(Ordering::Relaxed, Ordering::Relaxed, one_more).ok().map(|_| Self)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        HELPERS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A file that exists in the copy, and lacks its contents and attributes.
pub struct Job {
    pub source: File,
    pub copy: File,
    pub stat: Statx,
    /// What the file adds to the progress in all, however much is read of it.
    pub used_bytes: u64,
    pub path: PathBuf,
    /// The sum of the digests of what was copied, if one is kept.
    pub digests: Option<Arc<AtomicU64>>,
}

impl Job {
    fn run(self, copier: &mut Copier, flush: &Flush, progress: &Progress) -> Result<()> {
        let Self { source, copy, stat, used_bytes, path, digests } = self;
        let mut unreported = used_bytes;
        let mut report = |bytes: u64| {
            let share = bytes.min(unreported);
            unreported -= share;
            progress.advance(share)
        };
        let fill = || -> io::Result<()> {
            if stat.stx_size > 0 {
                expose_mapped_writes(&source)?;
                copier.fill_reporting(&source, &copy, stat.stx_size, &mut report)?;
                if let Some(sum) = digests {
                    let copied = File::open(path_through(&copy))?;
                    sum.fetch_add(Digest::of(&copied, stat.stx_ino, stat.stx_size, progress)?, Ordering::Relaxed);
                }
            }
            report(used_bytes)?;
            Attributes::read(Inode::Open(source.as_fd()), stat)?.apply(Inode::Open(copy.as_fd()))?;
            Ok(flush.add(copy.into())?)
        };
        fill().doing(|| format!("copy {path:?}"))
    }
}
