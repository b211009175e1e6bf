//! What a copy is made from.

use std::fs::{File, Metadata};
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use crate::host::tree::{self, Neighbours};
use crate::host::{Context, Progress, files};
use crate::pool::{Entry, EntryKind, Lock, OpenPool, reserve};
use crate::volume::{ContentSource, Error, Format, Result, Size, Tearing, WriteFn};

/// How often a copy is tried of something that cannot be held still.
pub const TRIES: usize = 3;

pub struct Source<'a> {
    pub entry: &'a Entry,
    /// A store gives up a volume's lock for as much of the copy as it can, so that the volume can be mounted.
    pub lock: Lock,
    pub tearing: Tearing,
    pub progress: &'a Arc<Progress>,
}

impl Source<'_> {
    /// Makes something that copies the source's files, once, into a volume of another type.
    pub fn into_files(self, pool: &OpenPool) -> Result<WriteFn> {
        let Self { entry, lock, progress, .. } = self;
        let root = entry.store.read(entry, Format::Files)?.ok_or(Error::NotOffered("way to read this as files"))?;
        let (lag, _kept) = (pool.lag_of(entry), keep_if_snapshot(entry, lock));
        let (entry, progress) = (entry.clone(), progress.clone());
        Ok(Box::new(move |to, neighbours| {
            let _kept = _kept;
            let used = entry.measure_files(&root, lag)?;
            progress.begin(used);
            let is_whole = entry.copy_files(&root, to, neighbours, &progress, lag).map_err(|error| match error {
                // No other node or later try would do better, so the caller must not take it for a full pool.
                _ if reserve::is_lack_of_space(&error) => Error::TooSmallForSource(Size(used)),
                other => other,
            })?;
            if is_whole { Ok(()) } else { Err(Error::KeptChanging(entry.volume_id()?)) }
        }))
    }
}

/// A snapshot is never mounted, so its lock is in nobody's way, and keeps it from being deleted.
pub fn keep_if_snapshot(entry: &Entry, lock: Lock) -> Option<Lock> {
    (entry.key.kind == EntryKind::Snapshots).then_some(lock)
}

impl OpenPool<'_> {
    /// How long a write to the entry may take to show on this node. Another node may mount a volume at any time.
    pub(super) fn lag_of(&self, entry: &Entry) -> Duration {
        if entry.key.kind == EntryKind::Volumes { self.pool.cache_time() } else { Duration::ZERO }
    }
}

impl Entry {
    /// Says whether the files under `root`, this entry's content, stayed unchanged meanwhile.
    pub(super) fn copy_files(
        &self,
        root: &File,
        to: &File,
        neighbours: Neighbours,
        progress: &Progress,
        lag: Duration,
    ) -> Result<bool> {
        let is_whole = tree::copy_reporting(root.as_fd(), to.as_fd(), neighbours, progress).and_then(|copied| {
            std::thread::sleep(lag);
            Ok(copied == tree::fingerprint(root.as_fd())?)
        });
        self.unless_deleted(root, lag, is_whole.map_err(Error::from))
    }

    pub(super) fn measure_files(&self, root: &File, lag: Duration) -> Result<u64> {
        Ok(self.unless_deleted(root, lag, tree::usage(root.as_fd()).map_err(Error::from))?.bytes)
    }

    /// The outcome of reading `content`, unless that has been deleted. A read may fail of it before the name is seen to go.
    pub(super) fn unless_deleted<T>(&self, content: &File, lag: Duration, outcome: Result<T>) -> Result<T> {
        if outcome.is_err() {
            std::thread::sleep(lag);
        }
        self.check_still_has(content).and(outcome)
    }

    /// Another process may delete or restore a volume that is read without its lock. A folder that was emptied by
    /// that looks like one that did not change.
    pub fn check_still_has(&self, content: &File) -> Result<()> {
        match (self.store.has_content(self, content)?, self.key.kind) {
            (true, _) => Ok(()),
            (false, EntryKind::Volumes) => Err(ContentSource::Volume(self.id.parse()?).missing()),
            (false, EntryKind::Snapshots) => Err(ContentSource::Snapshot(self.id.parse()?).missing()),
        }
    }

    pub(super) fn is_file_of_content(&self, content: &File) -> Result<bool> {
        let path = self.content();
        path.ancestors().skip(1).take(2).for_each(files::revalidate);
        // A network filesystem may no longer know even the open file.
        let inode = |found: std::io::Result<Metadata>| match found {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle) => Ok(None),
            other => other.map(|found| Some(found.ino())).doing(|| format!("look for {path:?}")),
        };
        Ok(inode(path.metadata())?.zip(inode(content.metadata())?).is_some_and(|(found, held)| found == held))
    }
}
