//! The shared pool as a node sees it: the pool's own view, and a claim for each mount.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Shared;
use super::folder::Folder;
use crate::backend::pool::{Key, Shelf};
use crate::host::mount::{self, Location, Mount};
use crate::volume::{
    Capability, Condition, Details, Directory, NodeTraits, Result, Size, Source, Sources, Topology, VolumeId,
};

/// How long an unmount waits for the shared filesystem before it leaves its claim for later.
const SETTLE_TIME: Duration = Duration::from_secs(6);
const SETTLE_INTERVAL: Duration = Duration::from_secs(1);

impl Shared {
    /// Clears the claims that a reboot, or an unmount while the filesystem was away, has left.
    pub fn settle_in_background(&self) {
        let shared = self.clone();
        std::thread::spawn(move || {
            loop {
                let is_due = shared.is_unsettled.swap(false, Relaxed) | shared.scope.locks.has_leaked();
                if is_due && shared.settle_all().is_err() {
                    shared.is_unsettled.store(true, Relaxed);
                }
                std::thread::sleep(SETTLE_INTERVAL);
            }
        });
    }

    fn settle_all(&self) -> Result<()> {
        let _open = self.pool.open_folder()?;
        self.scope.claims.post_notices()?;
        self.scope.locks.clear_abandoned()?;
        // One volume's failure does not keep the others waiting.
        self.scope.claims.own_keys()?.iter().map(|key| self.settle(key)).fold(Ok(()), Result::and)
    }

    fn settle(&self, key: &Key) -> Result<()> {
        let id = key.to_string().parse()?;
        self.pool.while_locked(key, || {
            self.pool.release(&id)?;
            let table = self.pool.namespace.mounts()?;
            let is_inside = |mount: &&Mount| mount.root.path().ancestors().any(|above| above.ends_with(key.path()));
            let mounts: Vec<_> = table.iter().filter(is_inside).map(|mount| mount.point.clone()).collect();
            let is_mounted = |path: &Path| {
                let Some(top) = self.pool.namespace.enter(|| mount::at(path))? else { return Ok(false) };
                Ok(table.iter().any(|stacked| stacked.point == top.point && self.is_mount_of(&id, stacked)))
            };
            let is_settled = self.scope.claims.prune(key, &mounts, is_mounted)?;
            self.is_unsettled.fetch_or(!is_settled, Relaxed);
            Ok(())
        })
    }
}

impl Sources for Shared {
    fn traits(&self) -> NodeTraits {
        self.pool.traits()
    }

    fn topology(&self) -> Result<Option<Topology>> {
        Ok(None)
    }

    fn open(&self, id: &VolumeId, capability: Option<&Capability>, details: &Details) -> Result<Source> {
        let Some(existing) = Folder::from_id(id) else { return self.pool.open(id, capability, details) };
        let folder = existing.open(&self.pool)?;
        capability.map_or(Ok(()), |capability| existing.check(capability))?;
        Ok(Source::Directory(Directory { folder, size: Size::default(), _lock: Box::new(()) }))
    }

    fn announce_mount(&self, id: &VolumeId, point: &Path) -> Result<()> {
        let Some(key) = Key::parse(Shelf::Volumes, id.as_str()) else { return Ok(()) };
        self.scope.claims.add(&self.pool.open_folder()?, &key, point)
    }

    fn is_mount_of(&self, id: &VolumeId, mount: &Mount) -> bool {
        match Folder::from_id(id) {
            Some(folder) => {
                // Every directory volume's data lies in a folder that a user's may be named like.
                let above = mount.root.path().parent().and_then(Path::file_name).and_then(|name| name.to_str());
                let is_volume = above.is_some_and(|name| Key::parse(Shelf::Volumes, name).is_some());
                folder.path.file_name().is_some() && mount.root.path().ends_with(folder.path) && !is_volume
            }
            None => self.pool.is_mount_of(id, mount),
        }
    }

    fn release(&self, id: &VolumeId) -> Result<()> {
        let Some(key) = Key::parse(Shelf::Volumes, id.as_str()) else { return Ok(()) };
        let shared = self.clone();
        if !matches!(self.watchdog.run(SETTLE_TIME, move || shared.settle(&key))?, Some(Ok(()))) {
            tracing::warn!(volume = %id, "cannot withdraw this node's claim now; will keep trying");
            self.is_unsettled.store(true, Relaxed);
        }
        Ok(())
    }

    fn condition(&self, id: &VolumeId) -> Result<Condition> {
        Folder::from_id(id).map_or_else(|| self.pool.condition(id), |folder| Ok(folder.describe(&self.pool)?.condition))
    }

    fn shelter(&self, id: &VolumeId, stray: &Location) -> Result<PathBuf> {
        match Folder::from_id(id) {
            Some(_) => self.pool.shelter_named("folder", stray),
            None => self.pool.shelter(id, stray),
        }
    }
}
