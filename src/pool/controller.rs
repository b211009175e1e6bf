//! The pool as the controller sees it.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::OptionFuture;

use super::open::{NAMESPACE_FOLDER, NEARLY_FULL, RECORD};
use super::{Entry, EntryKind, Key, OpenPool, Pool, Record, VolumeOptions, record, reserve};
use crate::host::space::Space;
use crate::host::{files, filesystem};
use crate::volume::{
    Absence, BackupId, Binding, Birth, CONTESTED_MARK, Capacity, Condition, ContentSource, ControllerBackend,
    Description, Error, Expansion, Guard, ID_MARK, Job, JobInfo, JobKind, Listing, NodeLabel, OWNER_MARK, Page,
    PoolUsage, Requirements, Result, Size, SizeRange, Snapshot, SnapshotId, SnapshotSpec, Tearing, Topology, Volume,
    VolumeId, VolumeSpec, uninterrupted,
};

/// This exceeds the number of inodes that spending the reserve frees for a moment.
const FEW_INODES: u64 = 64;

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

#[async_trait]
impl ControllerBackend for Pool {
    async fn check_health(&self) -> Result<()> {
        self.read(|root| root.pool.scope().check_node_id(&root.folder)).await
    }

    fn node_of(&self, id: &str) -> Option<NodeLabel> {
        Key::node_in(id)
    }

    fn is_foreign(&self, id: &VolumeId) -> bool {
        self.folder(id).is_some()
    }

    async fn create(&self, spec: VolumeSpec) -> Result<Volume> {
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
    async fn delete(&self, id: VolumeId) -> Result<()> {
        let Some(key) = self.key(EntryKind::Volumes, id.as_str())? else { return Ok(()) };
        self.jobs.cancel(&self.id(&key)).await;
        let _not_read = self.lock_for_reading(&key).await?;
        self.change(self.id(&key), move |root| root.delete_volume(&key, &id)).await
    }

    async fn get(&self, id: VolumeId) -> Result<Volume> {
        self.read(move |root| root.inspect(&id)).await
    }

    async fn list(&self, page: Page) -> Result<Listing<Volume>> {
        self.read(move |root| {
            let keys = root.keys_from(EntryKind::Volumes, &page)?;
            page.fill(keys.filter_map(|key| root.inspect_key(&key).transpose()), |volume| volume.id.to_string())
        })
        .await
    }

    async fn used(&self, id: VolumeId) -> Result<Option<Size>> {
        if self.is_foreign(&id) {
            return Ok(None);
        }
        self.read(move |root| root.volume(&id).and_then(|volume| volume.store.used(&volume)).map(Some)).await
    }

    async fn validate(&self, id: VolumeId, requirements: Requirements) -> Result<Option<String>> {
        if let Some(folder) = self.folder(&id) {
            self.get(id).await?;
            return Ok(requirements.capabilities.iter().find_map(|one| Some(folder.check(one).err()?.to_string())));
        }
        let record = self.read(move |root| root.volume(&id)?.record_as_found()).await?;
        Ok(VolumeOptions::parse(requirements, self)
            .map_or_else(|error| Some(error.to_string()), |options| options.validate(&record)))
    }

    async fn capacity(&self, requirements: Requirements, at: Option<Topology>) -> Result<Capacity> {
        let elsewhere = at.zip(self.owner()).is_some_and(|(place, owner)| place.node().as_ref() != Some(owner));
        let options = VolumeOptions::parse(requirements, self)?;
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

    async fn pools(&self) -> Result<Vec<PoolUsage>> {
        self.read(|root| Ok(vec![root.usage()?])).await
    }

    async fn expand(&self, id: VolumeId, size: SizeRange) -> Result<Expansion> {
        self.refuse_folder(&id)?;
        let key = self.volume_key(&id)?;
        let _not_read = self.lock_for_reading(&key).await?;
        let record = self.change(self.id(&key), move |root| root.expand(&id, size)).await?.record;
        Ok(Expansion { size: record.size, continues_on_node: record.kind.is_device() })
    }

    async fn create_snapshot(&self, spec: SnapshotSpec) -> Result<Snapshot> {
        self.refuse_folder(&spec.source)?;
        let mut parameters = spec.parameters.clone();
        let tearing = if parameters.take_switch("allowTorn")? == Some(true) { Tearing::Allow } else { Tearing::Refuse };
        parameters.finish()?;
        let key = Key::new(EntryKind::Snapshots, &spec.name);
        let (id, source) = (self.id(&key), ContentSource::Volume(spec.source.clone()));
        let job = Job::new(JobKind::Snapshot, spec.name.as_str(), serde_json::to_string(&spec)?);
        let progress = job.progress.clone();
        self.copy(id.clone(), source, job, move |root| root.create_snapshot(&key, &spec, tearing, &progress).map(drop))
            .await?;
        self.get_snapshot(id.parse()?).await
    }

    async fn restore(&self, id: VolumeId, snapshot: SnapshotId) -> Result<Volume> {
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

    async fn record_claim(&self, id: VolumeId, claim: String) -> Result<()> {
        if self.is_foreign(&id) {
            return Ok(());
        }
        self.change(self.id(&self.volume_key(&id)?), move |root| {
            let (volume, _lock) = root.locked(&ContentSource::Volume(id))?;
            let json = record::encode(&Record { claim: Some(claim), ..volume.record })?;
            Ok(files::replace(&volume.folder.join(RECORD), &json)?)
        })
        .await
    }

    async fn jobs(&self) -> Vec<JobInfo> {
        self.jobs.running(self.node())
    }

    async fn cancel_job(&self, kind: JobKind, subject: String) {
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

    async fn delete_snapshot(&self, id: SnapshotId) -> Result<()> {
        let found = match self.key(EntryKind::Snapshots, id.as_str()) {
            Err(_) => self.read(move |root| root.key(EntryKind::Snapshots, id.as_str())).await?,
            own => own?,
        };
        let Some(key) = found else { return Ok(()) };
        self.jobs.cancel(&self.id(&key)).await;
        self.change(self.id(&key), move |root| root.delete_snapshot(&key)).await
    }

    async fn get_snapshot(&self, id: SnapshotId) -> Result<Snapshot> {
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

    async fn list_snapshots(&self, of: Option<VolumeId>, page: Page) -> Result<Listing<Snapshot>> {
        self.read(move |root| {
            let all = root.keys_from(EntryKind::Snapshots, &page)?.filter_map(|key| root.sound_snapshot(&key));
            let wanted =
                all.filter(|found| !matches!((found, &of), (Ok(snapshot), Some(of)) if *of != snapshot.source));
            page.fill(wanted, |snapshot| snapshot.id.to_string())
        })
        .await
    }
}

impl OpenPool<'_> {
    /// A damaged volume is still a volume, with an abnormal condition.
    pub fn inspect(&self, id: &VolumeId) -> Result<Volume> {
        if let Some(folder) = self.pool.folder(id) {
            return folder.describe(self.pool);
        }
        let key = self.pool.volume_key(id)?;
        let mut volume = self.inspect_key(&key)?.ok_or_else(|| Error::NoVolume(id.clone()))?;
        if volume.condition == Condition::Healthy {
            let entry = self.volume(id)?;
            volume.condition = self.condition_for(&entry)?;
            volume.description.binding = binding(entry)?;
        }
        volume.is_contested = self.is_contested(&key);
        // Only this call is repeated while a workload frees space, so it refills the reserve.
        reserve::refill(&self.folder);
        Ok(volume)
    }

    fn is_contested(&self, key: &Key) -> bool {
        let folder = self.join(key.path()).join(NAMESPACE_FOLDER);
        files::revalidate(&folder);
        folder.join(CONTESTED_MARK).exists()
    }

    /// What the state of the pool's filesystem means for this volume.
    fn condition_for(&self, volume: &Entry) -> Result<Condition> {
        let Space { bytes, inodes } = Space::at(self.pool.path())?;
        let problem = if filesystem::recorded_errors(self.pool.path()) > 0 {
            "the pool's filesystem has met errors; look for their cause in the kernel log, then check it with e2fsck"
        } else if bytes.available < NEARLY_FULL.0 && !volume.store.is_reserved(volume)? {
            "the pool is full, so writes may fail; free some space in it"
        } else if !volume.record.kind.is_device() && inodes.total > 0 && inodes.available < FEW_INODES {
            "the pool is out of inodes, so new files may fail; delete some files in it"
        } else {
            return Ok(Condition::Healthy);
        };
        Ok(Condition::Abnormal(problem.into()))
    }

    fn inspect_key(&self, key: &Key) -> Result<Option<Volume>> {
        match self.read(key) {
            Ok(found) => found.map(|entry| self.describe(&entry)).transpose(),
            Err(error) => self.bare_volume(key, Err(error)).map(Some),
        }
    }

    fn bare_volume(&self, key: &Key, health: Result<()>) -> Result<Volume> {
        let condition = health.map_or_else(|error| Condition::Abnormal(error.to_string()), |()| Condition::Healthy);
        let topology = self.pool.owner().map(Topology::of_node).into_iter().collect();
        Ok(Volume { topology, condition, ..Volume::new(self.pool.id(key).parse()?) })
    }

    pub fn describe(&self, entry: &Entry) -> Result<Volume> {
        let volume = self.bare_volume(&entry.key, entry.check_content())?;
        let (size, origin) = (entry.record.size, entry.record.origin.clone());
        let (condition, is_superseded) = match self.why_superseded(entry)? {
            Some(reason) => (Condition::Abnormal(reason), true),
            None => (volume.condition, false),
        };
        let birth = entry.record.created.try_into().ok().map(Birth::Time);
        let description =
            Description { birth, backups: entry.record.backups.clone(), is_superseded, ..self.description(entry) };
        Ok(Volume { size, origin, condition, description, ..volume })
    }

    fn as_snapshot(&self, entry: Entry) -> Result<Snapshot> {
        entry.check_content()?;
        let description = self.description(&entry);
        let Entry { id, folder, record, .. } = entry;
        let Some(ContentSource::Volume(source)) = record.origin else {
            return Err(Error::Damaged { id, problem: format!("its {RECORD} names no volume"), folder });
        };
        Ok(Snapshot { id: id.parse()?, source, size: record.size, created: record.created, description })
    }

    fn description(&self, entry: &Entry) -> Description {
        Description {
            name: Some(entry.record.name.as_str().to_owned()),
            claim: entry.record.claim.clone(),
            kind: Some(entry.record.kind),
            node: self.pool.owner().cloned(),
            location: Some(entry.content().display().to_string()),
            ..Description::default()
        }
    }

    /// CSI has no way to list a snapshot as damaged, so one is logged and left out.
    fn sound_snapshot(&self, key: &Key) -> Option<Result<Snapshot>> {
        match self.read(key).transpose()?.and_then(|entry| self.as_snapshot(entry)) {
            Err(error @ Error::Damaged { .. }) => {
                tracing::warn!(%error, "left a snapshot out of the list");
                None
            }
            other => Some(other),
        }
    }

    /// A page's token is the last id of the page before.
    fn keys_from(&self, kind: EntryKind, page: &Page) -> Result<impl Iterator<Item = Key>> {
        let last = page.token.as_ref().map(|token| Key::from_id(kind, token).ok_or(Error::BadToken)).transpose()?;
        let owner = self.pool.owner().cloned();
        let is_later = move |key: &Key| last.as_ref().is_none_or(|(last, its_owner)| (key, &owner) > (last, its_owner));
        Ok(self.keys(kind)?.into_iter().filter(is_later))
    }
}

fn binding(Entry { folder, record, .. }: Entry) -> Result<Binding> {
    let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).trim().to_owned();
    let mark = |name| files::read(&folder.join(NAMESPACE_FOLDER).join(name)).map(|found| found.map(text));
    let (nomad_namespace, nomad_id) = (mark(OWNER_MARK)?, mark(ID_MARK)?);
    Ok(Binding {
        parameters: record.parameters(),
        class: record.class,
        is_block: record.is_block,
        filesystem: record.filesystem,
        nomad_namespace,
        nomad_id,
    })
}
