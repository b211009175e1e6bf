//! Keeps this node's mount records in step with its mounts, through reboots and outages of the filesystem.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use super::mount_records::Exclusivity;
use super::presence::{ANSWER_INTERVAL, Presence};
use super::scope::AllNodes;
use crate::host::mount::{self, Mount, MountTable};
use crate::pool::{self, Key, Pool, Scope};
use crate::volume::Result;

const SETTLE_INTERVAL: Duration = Duration::from_secs(1);

impl AllNodes {
    /// Answering has a thread of its own, so that a node that is busy with its records is not taken for dead.
    pub fn settle_in_background(self: Arc<Self>, pool: Pool) {
        let scope = self.clone();
        thread::spawn(move || {
            loop {
                let was_doubted = scope.presence.as_ref().is_some_and(Presence::was_doubted);
                let is_due = scope.is_unsettled.swap(false, Relaxed) | scope.locks.has_leaked();
                if (is_due || was_doubted) && scope.settle_all(&pool).is_err() {
                    scope.is_unsettled.store(true, Relaxed);
                }
                thread::sleep(SETTLE_INTERVAL);
            }
        });
        thread::spawn(move || {
            while let Some(presence) = &self.presence {
                // CSI's `Probe` reports a pool that cannot be read.
                let _ = presence.answer(&self.settings.path);
                thread::sleep(ANSWER_INTERVAL);
            }
        });
    }

    fn settle_all(&self, pool: &Pool) -> Result<()> {
        let folder = pool.open_folder()?;
        self.check_node_id(&folder)?;
        self.locks.clear_abandoned()?;
        let mounted = pool.mounted(&pool.namespace.mounts()?)?;
        // One volume's failure does not keep the others waiting.
        let recorded =
            mounted.iter().map(|(key, points)| self.record_again(pool, key, points)).fold(Ok(()), Result::and);
        self.records.keys_of(pool.node())?.iter().map(|key| self.settle(pool, key)).fold(recorded, Result::and)
    }

    /// Guards a volume that is mounted here without a record. On a forgotten node this fails, and is retried until that
    /// is undone.
    fn record_again(&self, pool: &Pool, key: &Key, points: &[PathBuf]) -> Result<()> {
        if points.first().map_or(Ok(true), |point| self.records.covers(key, point))? {
            return Ok(());
        }
        let add = |point: &PathBuf| self.records.add(&pool.open_folder()?, key, point, Exclusivity::Unknown);
        pool.while_locked(key, || points.iter().try_for_each(add))
    }

    /// Removes this node's records of the volume whose mounts are gone.
    pub fn settle(&self, pool: &Pool, key: &Key) -> Result<()> {
        pool.while_locked(key, || {
            pool.release_devices(key)?;
            let table = pool.namespace.mounts()?;
            let is_inside = |mount: &&Mount| mount.root.path().ancestors().any(|above| above.ends_with(key.path()));
            let mounts: Vec<_> = table.iter().filter(is_inside).map(|mount| mount.point.clone()).collect();
            let is_settled = self.records.prune(key, &mounts, |path| is_mounted(pool, key, &table, path))?;
            self.is_unsettled.fetch_or(!is_settled, Relaxed);
            Ok(())
        })
    }
}

/// Whether the volume is mounted at `path`, even if another mount covers it.
pub fn is_mounted(pool: &Pool, key: &Key, table: &MountTable, path: &Path) -> Result<bool> {
    let Some(top) = pool.namespace.enter(|| mount::at(path))? else { return Ok(false) };
    Ok(table.iter().any(|stacked| stacked.point == top.point && pool::is_mount_of(key, stacked)))
}
