//! The shared pool as a node sees it: the pool's own view, and a claim for each mount.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Shared;
use super::claims::Tenure;
use super::folder::Folder;
use crate::backend::pool::{Key, Shelf};
use crate::host::mount::{Location, Mount};
use crate::volume::{
    AccessMode, Capability, Condition, Details, Directory, NodeTraits, Result, Size, Source, Sources, Topology,
    VolumeId,
};

/// How long an unmount waits for the shared filesystem before it leaves its claim for later.
const SETTLE_TIME: Duration = Duration::from_secs(6);

impl Shared {
    /// How a new mount holds its volume. Fails if it must be the only node's, and another node has the volume.
    fn tenure(&self, id: &VolumeId, key: &Key, mode: AccessMode, for_writer: bool) -> Result<Tenure> {
        let is_for_many = mode.spans_nodes()
            || self.pool.mode_for_many_nodes(id)?.is_some_and(|many| many == AccessMode::ClusterWriters || !for_writer);
        if is_for_many {
            return Ok(Tenure::Many);
        }
        self.scope.claims.sole_tenure(id, key, |path| self.is_mounted(id, &self.pool.namespace.mounts()?, path))
    }
}

impl Sources for Shared {
    fn traits(&self) -> NodeTraits {
        self.pool.traits()
    }

    fn topology(&self) -> Result<Option<Topology>> {
        Ok(None)
    }

    fn applies_mount_group(&self) -> bool {
        true
    }

    fn open(&self, id: &VolumeId, capability: Option<&Capability>, details: &Details) -> Result<Source> {
        let Some(existing) = Folder::from_id(id) else { return self.pool.open(id, capability, details) };
        let folder = existing.open(&self.pool)?;
        capability.map_or(Ok(()), |capability| existing.check(capability))?;
        Ok(Source::Directory(Directory { folder, size: Size::default(), is_foreign: true, _lock: Box::new(()) }))
    }

    fn announce_mount(&self, id: &VolumeId, point: &Path, mode: AccessMode, for_writer: bool) -> Result<()> {
        let Some(key) = Key::parse(Shelf::Volumes, id.as_str()) else { return Ok(()) };
        self.scope.claims.add(&self.pool.open_folder()?, &key, point, self.tenure(id, &key, mode, for_writer)?)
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
        if let Some(folder) = Folder::from_id(id) {
            return Ok(folder.describe(&self.pool)?.condition);
        }
        let condition = self.pool.condition(id)?;
        let key = Key::parse(Shelf::Volumes, id.as_str()).filter(|_| condition == Condition::Healthy);
        let takeover = key.map(|key| self.scope.claims.takeover(&key)).transpose()?.flatten();
        Ok(takeover.map_or(condition, |error| Condition::Abnormal(error.to_string())))
    }

    fn is_responsive(&self) -> bool {
        self.pool.is_responsive()
    }

    fn shelter(&self, id: &VolumeId, stray: &Location) -> Result<PathBuf> {
        match Folder::from_id(id) {
            Some(_) => self.pool.shelter_named("folder", stray),
            None => self.pool.shelter(id, stray),
        }
    }
}
