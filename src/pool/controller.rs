//! The pool as the controller sees it.

use std::sync::Arc;

use futures_util::future::OptionFuture;

use super::open::RECORD;
use super::{EntryKind, Key, OpenPool, Pool, Record, VolumeOptions, record};
use crate::host::files;
use crate::volume::{
    ALLOW_TORN, Absence, BackupId, Capacity, ContentSource, Error, Expansion, Guard, Job, JobKind, NodeLabel,
    Requirements, Result, Size, SizeRange, Snapshot, SnapshotId, SnapshotSpec, Tearing, Topology, Volume, VolumeId,
    VolumeSpec, uninterrupted,
};

impl Pool {
    /// Whether the pool has this entry, and its free space.
    pub async fn survey(&self, key: Key) -> Result<(bool, Size)> {
        self.read(move |root| Ok((files::exists(&root.join(key.path()))?, root.free()?))).await
    }

    /// See [`Members::release`](crate::volume::Members::release).
    pub async fn release_node(&self, node: NodeLabel, absence: Absence) -> Result<Vec<VolumeId>> {
        self.read(move |root| root.pool.scope().release_node(root.pool, &node, absence)).await
    }

    pub(super) async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&OpenPool) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let pool = self.clone();
        uninterrupted((), move || work(&pool.root()?)).await
    }

    /// Runs `work` after this process's earlier work on the same subject has ended.
    pub(super) async fn change<T: Send + 'static>(
        &self,
        subject: String,
        work: impl FnOnce(&OpenPool) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (pool, guard) = (self.clone(), self.locks.lock(subject).await?);
        uninterrupted(guard, move || work(&pool.root()?)).await
    }

    /// Runs, as a job, a change of `id` that copies `source`.
    async fn copy(
        &self,
        id: String,
        source: ContentSource,
        job: Job,
        work: impl FnOnce(&OpenPool) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (pool, subject) = (self.clone(), id.clone());
        self.jobs
            .run(id, job, async move {
                let volume = pool.key(EntryKind::Volumes, source.id()).ok().flatten();
                let _reading =
                    OptionFuture::from(volume.as_ref().map(|key| pool.lock_for_reading(key))).await.transpose()?;
                pool.change(subject, work).await
            })
            .await
    }

    /// A copy gives up its source's own lock, so that the source can be mounted. This keeps out all else meanwhile.
    /// A backup that has it gives way.
    pub(super) async fn lock_for_reading(&self, key: &Key) -> Result<Guard> {
        self.captures.interrupt(key);
        self.locks.lock(self.being_copied(key)).await
    }

    pub(super) fn try_lock_for_reading(&self, key: &Key) -> Option<Guard> {
        self.locks.try_lock(self.being_copied(key))
    }

    fn being_copied(&self, key: &Key) -> String {
        format!("{}, which is being copied,", self.id(key))
    }
}

/// See [`ControllerBackend`](crate::volume::ControllerBackend), which [`Pools`](super::Pools) implements with these.
impl Pool {
    pub(super) async fn create(&self, spec: VolumeSpec) -> Result<Volume> {
        if let Some(ContentSource::Volume(source)) = &spec.origin {
            self.refuse_folder(source)?;
        }
        let options = VolumeOptions::parse(spec.requirements.clone(), self)?;
        let key = Key::new(EntryKind::Volumes, &spec.name);
        let (id, may_be_here) = (self.id(&key), self.owner().is_none_or(|owner| spec.placement.allows(owner)));
        let Some(origin) = spec.origin.clone().filter(|_| may_be_here) else {
            return self
                .change(id, move |root| root.describe(&root.create_volume(&key, &spec, &options, &Arc::default())?))
                .await;
        };
        let job = Job::for_volume(&spec)?;
        let progress = job.progress.clone();
        let create = move |root: &OpenPool| match BackupId::in_origin(spec.origin.as_ref()) {
            Some(backup) => root.create_from_backup(&key, &spec, &options, &backup, &progress),
            None => root.create_volume(&key, &spec, &options, &progress).map(drop),
        };
        self.copy(id.clone(), origin, job, create).await?;
        self.read(move |root| root.describe(&root.volume(&id.parse()?)?)).await
    }

    /// An existing folder has no key, so this succeeds and the folder stays.
    pub(super) async fn delete(&self, id: VolumeId) -> Result<()> {
        let Some(key) = self.key(EntryKind::Volumes, id.as_str())? else { return Ok(()) };
        self.jobs.cancel(&self.id(&key)).await;
        let _not_read = self.lock_for_reading(&key).await?;
        self.change(self.id(&key), move |root| root.delete_volume(&key, &id)).await
    }

    pub(super) async fn get(&self, id: VolumeId) -> Result<Volume> {
        self.read(move |root| root.inspect(&id)).await
    }

    pub(super) async fn used(&self, id: VolumeId) -> Result<Option<Size>> {
        if self.folder(&id).is_some() {
            return Ok(None);
        }
        self.read(move |root| root.volume(&id).and_then(|volume| volume.store.used(&volume)).map(Some)).await
    }

    pub(super) async fn validate(&self, id: VolumeId, requirements: Requirements) -> Result<Option<String>> {
        if let Some(folder) = self.folder(&id) {
            self.get(id).await?;
            return Ok(requirements.capabilities.iter().find_map(|one| Some(folder.check(one).err()?.to_string())));
        }
        let record = self.read(move |root| root.volume(&id)?.record_as_found()).await?;
        Ok(VolumeOptions::parse(requirements, self).map_or_else(
            |error| Some(error.to_string()),
            |options| match options.names_another_pool(self) {
                true => Some(format!("the volume lies in the pool {}", self.name())),
                false => options.validate(&record),
            },
        ))
    }

    pub(super) async fn capacity(&self, requirements: Requirements, at: Option<Topology>) -> Result<Capacity> {
        let elsewhere = at.zip(self.owner()).is_some_and(|(place, owner)| place.node().as_ref() != Some(owner));
        let options = VolumeOptions::parse(requirements, self)?;
        options.check_type_fits()?;
        let Some((kind, _)) = options.kind(None, false).ok().filter(|_| !elsewhere) else {
            return Ok(Capacity::default());
        };
        let measure = move |root: &OpenPool| match options.reserves(root, kind, false) {
            _ if root.is_evacuating()? => Ok(Size(0)),
            true => Ok(root.room()?.grantable()),
            false => root.free(),
        };
        self.read(measure).await.map(|free| Capacity { available: free, largest_volume: free })
    }

    pub(super) async fn expand(&self, id: VolumeId, size: SizeRange) -> Result<Expansion> {
        self.refuse_folder(&id)?;
        let key = self.volume_key(&id)?;
        let _not_read = self.lock_for_reading(&key).await?;
        let record = self.change(self.id(&key), move |root| root.expand(&id, size)).await?.record;
        Ok(Expansion { size: record.size, continues_on_node: record.kind.is_device() })
    }

    pub(super) async fn create_snapshot(&self, spec: SnapshotSpec) -> Result<Snapshot> {
        self.refuse_folder(&spec.source)?;
        let mut parameters = spec.parameters.clone();
        let tearing = if parameters.take_switch(ALLOW_TORN)? == Some(true) { Tearing::Allow } else { Tearing::Refuse };
        parameters.finish()?;
        let key = Key::new(EntryKind::Snapshots, &spec.name);
        let (id, source) = (self.id(&key), ContentSource::Volume(spec.source.clone()));
        let job = Job::new(JobKind::Snapshot, spec.name.as_str(), serde_json::to_string(&spec)?);
        let progress = job.progress.clone();
        self.copy(id.clone(), source, job, move |root| root.create_snapshot(&key, &spec, tearing, &progress).map(drop))
            .await?;
        self.get_snapshot(id.parse()?).await
    }

    pub(super) async fn restore(&self, id: VolumeId, snapshot: SnapshotId) -> Result<Volume> {
        self.refuse_folder(&id)?;
        let subject = self.id(&self.volume_key(&id)?);
        let job = Job::new(JobKind::Restore, &subject, snapshot.to_string());
        let (volume, progress) = (id.clone(), job.progress.clone());
        self.copy(subject, ContentSource::Volume(id.clone()), job, move |root| {
            match BackupId::in_snapshot_id(snapshot.as_str()) {
                Some(backup) => root.restore_from_backup(&volume, &backup, &progress),
                None => root.restore(&volume, &snapshot, &progress),
            }
        })
        .await?;
        self.get(id).await
    }

    pub(super) async fn record_claim(&self, id: VolumeId, claim: String) -> Result<()> {
        if self.folder(&id).is_some() {
            return Ok(());
        }
        self.change(self.id(&self.volume_key(&id)?), move |root| {
            let (volume, _lock) = root.locked(&ContentSource::Volume(id))?;
            let json = record::encode(&Record { claim: Some(claim), ..volume.record })?;
            Ok(files::replace(&volume.folder.join(RECORD), &json)?)
        })
        .await
    }

    pub(super) async fn cancel_job(&self, kind: JobKind, subject: String) {
        let id_for = |kind| subject.parse().ok().map(|name| self.id(&Key::new(kind, &name)));
        let id = match kind {
            JobKind::Volume => id_for(EntryKind::Volumes),
            JobKind::Snapshot => id_for(EntryKind::Snapshots),
            JobKind::Restore => Some(subject),
            JobKind::Backup | JobKind::Delete | JobKind::Unknown => None,
        };
        if let Some(id) = id {
            self.jobs.cancel(&id).await;
        }
    }

    pub(super) async fn delete_snapshot(&self, id: SnapshotId) -> Result<()> {
        let found = match self.key(EntryKind::Snapshots, id.as_str()) {
            Err(_) => self.read(move |root| root.key(EntryKind::Snapshots, id.as_str())).await?,
            own => own?,
        };
        let Some(key) = found else { return Ok(()) };
        self.jobs.cancel(&self.id(&key)).await;
        self.change(self.id(&key), move |root| root.delete_snapshot(&key)).await
    }

    pub(super) async fn get_snapshot(&self, id: SnapshotId) -> Result<Snapshot> {
        self.read(move |root| {
            let found = root.find(EntryKind::Snapshots, id.as_str())?.ok_or_else(|| Error::NoSnapshot(id.clone()))?;
            let snapshot = root.as_snapshot(found)?;
            // A caller that asks by an id from before a move looks for that id in the answer.
            Ok(if Key::node_in(id.as_str()).as_ref() == root.pool.owner() {
                snapshot
            } else {
                Snapshot { id, ..snapshot }
            })
        })
        .await
    }
}
