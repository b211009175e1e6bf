//! Keeps this node's claims in step with its mounts, through reboots and outages of the filesystem.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use super::Shared;
use super::claims::Tenure;
use super::presence::{ANSWER_INTERVAL, Presence};
use crate::backend::pool::{Key, Shelf};
use crate::host::mount::{self, Location, Mount, MountTable};
use crate::volume::{Result, Sources, VolumeId};

const SETTLE_INTERVAL: Duration = Duration::from_secs(1);

impl Shared {
    /// Answering has a thread of its own, so that a node that is busy settling is not taken for dead.
    pub fn settle_in_background(&self) {
        let (shared, scope) = (self.clone(), self.scope.clone());
        thread::spawn(move || {
            loop {
                let was_doubted = shared.scope.presence.as_ref().is_some_and(Presence::was_doubted);
                let is_due = shared.is_unsettled.swap(false, Relaxed) | shared.scope.locks.has_leaked();
                if (is_due || was_doubted) && shared.settle_all().is_err() {
                    shared.is_unsettled.store(true, Relaxed);
                }
                thread::sleep(SETTLE_INTERVAL);
            }
        });
        thread::spawn(move || {
            while let Some(presence) = &scope.presence {
                // Probe reports a pool that cannot be read.
                let _ = presence.answer(&scope.path);
                thread::sleep(ANSWER_INTERVAL);
            }
        });
    }

    fn settle_all(&self) -> Result<()> {
        let pool = self.pool.open_folder()?;
        let claims = &self.scope.claims;
        self.scope.check_node_id(&pool)?;
        claims.post_notices()?;
        self.scope.locks.clear_abandoned()?;
        let table = self.pool.namespace.mounts()?;
        let mut mounted = directories_in(&table, &Location::of(pool.as_fd())?);
        mounted.extend(self.pool.mounted_images(&table)?);
        // One volume's failure does not keep the others waiting.
        let claimed = mounted.iter().map(|(key, points)| self.claim_again(key, points)).fold(Ok(()), Result::and);
        claims.keys_of(&claims.0.node)?.iter().map(|key| self.settle(key)).fold(claimed, Result::and)
    }

    /// Guards a volume that is mounted here without a claim. On a forgotten node this fails, and is retried until that is
    /// undone.
    fn claim_again(&self, key: &Key, points: &[PathBuf]) -> Result<()> {
        let claims = &self.scope.claims;
        if points.first().map_or(Ok(true), |point| claims.covers(key, point))? {
            return Ok(());
        }
        let add = |point: &PathBuf| claims.add(&self.pool.open_folder()?, key, point, Tenure::Unknown);
        self.pool.while_locked(key, || points.iter().try_for_each(add))
    }

    /// Withdraws this node's claims on the volume whose mounts are gone.
    pub(super) fn settle(&self, key: &Key) -> Result<()> {
        let id = key.to_string().parse()?;
        self.pool.while_locked(key, || {
            self.pool.release(&id)?;
            let table = self.pool.namespace.mounts()?;
            let is_inside = |mount: &&Mount| mount.root.path().ancestors().any(|above| above.ends_with(key.path()));
            let mounts: Vec<_> = table.iter().filter(is_inside).map(|mount| mount.point.clone()).collect();
            let is_settled = self.scope.claims.prune(key, &mounts, |path| self.is_mounted(&id, &table, path))?;
            self.is_unsettled.fetch_or(!is_settled, Relaxed);
            Ok(())
        })
    }

    /// Also if another mount covers it.
    pub(super) fn is_mounted(&self, id: &VolumeId, table: &MountTable, path: &Path) -> Result<bool> {
        let Some(top) = self.pool.namespace.enter(|| mount::at(path))? else { return Ok(false) };
        Ok(table.iter().any(|stacked| stacked.point == top.point && self.is_mount_of(id, stacked)))
    }
}

/// The directory volumes of the pool that are mounted, each with its first mount point. One claim is enough for a
/// directory, since the last one stays for as long as any mount does.
fn directories_in(table: &MountTable, pool: &Location) -> BTreeMap<Key, Vec<PathBuf>> {
    let (shelf, mut mounted) = (pool.join(Shelf::Volumes.folder()), BTreeMap::new());
    for mount in table.iter() {
        let name = shelf.path_to(&mount.root).and_then(|path| path.iter().next()?.to_str());
        if let Some(key) = name.and_then(|name| Key::parse(Shelf::Volumes, name)) {
            mounted.entry(key).or_insert_with(|| vec![mount.point.clone()]);
        }
    }
    mounted
}
