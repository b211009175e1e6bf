//! Stores one backup. Its data may come in several passes, and nothing is listed until the commit.

use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use rustic_core::TreeId;
use rustic_core::repofile::{SnapshotFile, SnapshotId};

use super::archiver::archive;
use super::nodes::{FILES, IMAGE};
use super::opening::Opened;
use super::packer::Stock;
use super::source::Source;
use crate::host::{Context, tree};
use crate::volume::{Backup, BackupError, Format, Recipe, Result, Size};

/// How long a backup waits for a prune to end.
const LOCK_TIMEOUT: Duration = Duration::from_secs(15 * 60);

pub struct Draft {
    /// The volume's last backup. It may be deleted at any time, but the lock keeps its data.
    earlier: Option<(SnapshotId, TreeId)>,
    last_pass: Option<(TreeId, Size)>,
    /// `None` once a pass has added to the repository.
    stock: Option<Stock>,
}

impl Draft {
    /// Also gives the time of the volume's last scheduled backup.
    pub fn begin(repository: &Opened, series: &str) -> Result<(Self, Option<Timestamp>)> {
        repository.lock(false, LOCK_TIMEOUT)?;
        let mut own = repository.snapshots()?.backups;
        own.retain(|stored| stored.backup.of.series == series && !stored.backup.is_postdated());
        let earlier = own.last().map(|last| (last.file.into(), last.snapshot.tree));
        let scheduled = own.iter().rfind(|stored| stored.backup.of.name.is_none()).map(|stored| stored.backup.created);
        Ok((Self { earlier, last_pass: None, stock: None }, scheduled))
    }

    pub fn prepare(&mut self, repository: &Opened) -> Result<()> {
        self.stock = Some(self.take_stock(repository)?);
        Ok(())
    }

    fn take_stock(&mut self, repository: &Opened) -> Result<Stock> {
        self.stock.take().map_or_else(|| Stock::of(repository), Ok)
    }

    pub fn pass(
        &mut self,
        repository: &Opened,
        data: Option<(Format, File)>,
        instant: SystemTime,
        recipe: Recipe,
    ) -> Result<()> {
        let trusts_times = data.as_ref().map_or(Ok(false), |(_, file)| tree::times_show_mapped_writes(file));
        let trusts_times = trusts_times.doing(|| "examine the volume's filesystem".into())?;
        let earlier = self.last_pass.map(|(tree, _)| tree).or(self.earlier.map(|(_, tree)| tree));
        let watch = repository.adapter.watch.clone();
        watch.progress.begin(0);
        let (stock, source) = (self.take_stock(repository)?, Source::new(data, instant, recipe, watch)?);
        let stored = archive(repository, &stock, source, earlier.filter(|_| trusts_times));
        // What looks like damage may be the work of a prune, after someone has removed the lock.
        self.last_pass = Some(stored.or_else(|error| repository.adapter.lock()?.renew().and(Err(error)))?);
        Ok(())
    }

    pub fn commit(self, repository: &Opened, backup: Backup) -> Result<Backup> {
        let (tree, data_bytes) =
            self.last_pass.ok_or_else(|| BackupError::WorkerFailed("it was given no data".into()))?;
        let mut snapshot = SnapshotFile { tree, parent: self.earlier.map(|(id, _)| id), ..SnapshotFile::default() };
        snapshot.paths.add(format!("/{}", if backup.format == Format::Files { FILES } else { IMAGE }));
        let uploaded_bytes = Size(repository.adapter.uploaded.load(Relaxed));
        repository.save(snapshot, Backup { data_bytes, uploaded_bytes, ..backup })
    }
}
