//! Deleting backups, freeing their space, and checking what is left.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustic_core::{CheckOptions, PruneOptions, ReadSubsetOption};

use super::adapter::{damaged, explain};
use super::opening::Opened;
use super::protocol::Depth;
use super::storage::Kind;
use crate::volume::{BackupError, BackupId, Result, Size};

/// How long these wait for a lock that is in their way.
const LOCK_TIMEOUT: Duration = Duration::from_secs(20);
const PROBLEMS_SHOWN: usize = 3;

impl Opened {
    /// Their data stays until the next prune, so this can run beside backups.
    pub fn delete(&self, ids: &[BackupId]) -> Result<()> {
        self.lock(false, LOCK_TIMEOUT)?;
        let all = self.snapshots()?;
        let sound = all.backups.iter().filter(|stored| ids.contains(&stored.backup.id)).map(|stored| &stored.file);
        let broken = all.damaged.iter().filter(|file| ids.iter().any(|id| id.0 == file.to_hex().as_str()));
        sound.chain(broken).try_for_each(|file| self.adapter.storage.remove(Kind::Snapshot, file))
    }

    /// Returns the space that it has freed.
    pub fn prune(&self) -> Result<Size> {
        self.lock(true, LOCK_TIMEOUT)?;
        let storage = &self.adapter.storage;
        let stored = || Result::Ok(storage.list(Kind::Pack)?.iter().map(|(_, size)| u64::from(*size)).sum::<u64>());
        // The library would otherwise keep packs for a day under a mark that restic does not know.
        let (before, options) = (stored()?, PruneOptions::default().instant_delete(true));
        self.rustic.prune_plan(&options).and_then(|plan| self.rustic.prune(&options, plan)).map_err(explain)?;
        self.ensure_complete(self.snapshots()?.roots())?;
        storage.tidy()?;
        Ok(Size(before.saturating_sub(stored()?)))
    }

    /// Returns how many backups there are.
    pub fn check(&self, depth: Depth) -> Result<usize> {
        self.lock(false, LOCK_TIMEOUT)?;
        self.adapter.distrusts_cache.store(true, Relaxed);
        let all = self.snapshots()?;
        if let Some(file) = all.damaged.first() {
            return Err(damaged(Kind::Snapshot, file, "cannot be read"));
        }
        self.ensure_complete(all.roots())?;
        let options = match depth {
            Depth::Structure => CheckOptions::default(),
            Depth::Part { number, of } => {
                CheckOptions::default().read_data(true).read_data_subset(ReadSubsetOption::IdSubSet((number, of)))
            }
            Depth::AllData => CheckOptions::default().read_data(true),
        };
        let mut results = self.rustic.check_with_trees(options, all.roots()).map_err(explain)?;
        if results.is_ok().is_ok() {
            return Ok(all.backups.len());
        }
        // Errors come before warnings. The library does not export the type that tells them apart.
        results.0.sort_by_key(|(level, _)| format!("{level:?}") != "Error");
        let problems =
            results.0.iter().take(PROBLEMS_SHOWN).map(|(_, problem)| format!("{:.200}", problem.to_string()));
        Err(BackupError::Damaged(problems.collect::<Vec<_>>().join(", ").replace('\n', " ")).into())
    }
}
