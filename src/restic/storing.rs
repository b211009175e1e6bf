//! Stores one backup. Its data may come in several passes, and nothing is listed until the commit.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use rustic_core::repofile::{SnapshotFile, SnapshotId};
use rustic_core::{BackupOptions, IndexedIdsStatus, ParentOptions};

use super::adapter::explain;
use super::nodes::{FILES, IMAGE};
use super::opening::Opened;
use super::snapshots::Stored;
use super::source::Source;
use super::storage::Kind;
use crate::host::{Context, tree};
use crate::volume::{Backup, BackupError, ErrorKind, Format, Recipe, Result, Size};

/// How long a backup waits for a prune to end.
const PATIENCE: Duration = Duration::from_secs(15 * 60);

pub struct Draft {
    /// The volume's last backup, unless that is damaged.
    earlier: Option<SnapshotId>,
    last_pass: Option<SnapshotFile>,
    /// `None` once a pass has added to the repository.
    index: Option<rustic_core::Repository<IndexedIdsStatus>>,
    data_bytes: Size,
}

impl Draft {
    /// Also gives the time of the volume's last scheduled backup.
    pub fn begin(repository: &Opened, series: &str) -> Result<(Self, Option<Timestamp>)> {
        repository.lock(false, PATIENCE)?;
        let mut own = repository.snapshots()?.backups;
        own.retain(|stored| stored.backup.of.series == series && !stored.backup.is_postdated());
        let is_complete = |last: &Stored| match repository.ensure_complete([last.snapshot.tree]) {
            Err(error) if error.kind() == ErrorKind::Damaged => Ok(false),
            outcome => outcome.map(|()| true),
        };
        let mut earlier = None;
        // It may be deleted at any time, but the lock keeps its data.
        if let Some(last) = own.last()
            && is_complete(last)?
            && let Some(sealed) = repository.adapter.find(Kind::Snapshot, &last.file, true)?
        {
            repository.adapter.hold(last.file, sealed);
            earlier = Some(last.file.into());
        }
        let scheduled = own.iter().rfind(|stored| stored.backup.of.name.is_none()).map(|stored| stored.backup.created);
        Ok((Self { earlier, last_pass: None, index: None, data_bytes: Size(0) }, scheduled))
    }

    pub fn prepare(&mut self, repository: &Opened) -> Result<()> {
        self.index = Some(self.take_index(repository)?);
        Ok(())
    }

    fn take_index(&mut self, repository: &Opened) -> Result<rustic_core::Repository<IndexedIdsStatus>> {
        self.index.take().map_or_else(|| repository.reopen()?.to_indexed_ids().map_err(explain), Ok)
    }

    pub fn pass(
        &mut self,
        repository: &Opened,
        data: Option<(Format, File)>,
        instant: SystemTime,
        recipe: Recipe,
    ) -> Result<()> {
        let (top, trusts_times) = match &data {
            Some((format, file)) => (
                if *format == Format::Files { FILES } else { IMAGE },
                tree::times_show_mapped_writes(file).doing(|| "examine the volume's filesystem".into())?,
            ),
            None => (FILES, false),
        };
        let parent = self.last_pass.as_ref().map(|snapshot| snapshot.id).or(self.earlier).filter(|_| trusts_times);
        let parents: Vec<_> = parent.iter().map(|id| id.to_hex().to_string()).collect();
        // The library compares inodes only when told to ignore them. A test fails if it ever stops doing so.
        let parent = ParentOptions::default().force(parents.is_empty()).parents(parents).ignore_inode(true);
        let options = BackupOptions::default().no_scan(true).parent_opts(parent);
        let watch = repository.adapter.watch.clone();
        watch.progress.begin(0);
        let (index, source) = (self.take_index(repository)?, Source::new(data, instant, recipe, watch)?);
        let stored =
            index.archive(&options, &source, SnapshotFile::default(), &[Path::new("/").join(top)]).map_err(explain)?;
        // The top folder counts too.
        let count = stored.summary.as_ref().map(|it| it.total_files_processed + it.total_dirs_processed);
        if count != Some(source.tally.entries.load(Relaxed) + 1) {
            return Err(BackupError::WorkerDied("it has left out a file".into()).into());
        }
        (self.last_pass, self.data_bytes) = (Some(stored), Size(source.tally.bytes.load(Relaxed)));
        Ok(())
    }

    pub fn commit(self, repository: &Opened, backup: Backup) -> Result<Backup> {
        let snapshot = self.last_pass.ok_or_else(|| BackupError::WorkerDied("it was given no data".into()))?;
        drop(self.index);
        repository.ensure_complete([snapshot.tree])?;
        let (data_bytes, uploaded_bytes) = (self.data_bytes, Size(repository.adapter.uploaded.load(Relaxed)));
        let snapshot = SnapshotFile { parent: self.earlier, parents: Vec::new(), ..snapshot };
        repository.save(snapshot, Backup { data_bytes, uploaded_bytes, ..backup })
    }
}
