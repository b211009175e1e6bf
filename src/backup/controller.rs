//! A backend's controller, with backups as one more kind of snapshot.

use std::sync::Arc;

use async_trait::async_trait;

use super::Manager;
use super::lookup::as_snapshot;
use super::manager::Occasion;
use crate::restic::Lane;
use crate::restic::protocol::Describe;
use crate::volume::{
    ALLOW_TORN, BackupId, Capability, Capacity, Context, ControllerBackend, Error, Expansion, HeldDisks, Job, JobInfo,
    JobKind, Listing, NodeId, NodeInfo, NodeLabel, Page, PartialList, PoolUsage, Requirements, Result, Size, SizeRange,
    Snapshot, SnapshotId, SnapshotSpec, Tearing, Topology, Volume, VolumeId, VolumeSpec,
};

/// The snapshot parameter that asks for a backup.
const AS_BACKUP: &str = "backup";
/// Starts the token of a page of backups. Those come after the backend's own snapshots.
const TOKEN: &str = "backups:";

pub struct WithBackups(pub Arc<Manager>);

impl WithBackups {
    fn for_backend(&self, mut requirements: Requirements) -> Result<Requirements> {
        self.0.take_own(&mut requirements.parameters).map(|_| requirements)
    }

    async fn back_up(&self, mut spec: SnapshotSpec) -> Result<Snapshot> {
        let (manager, job) =
            (self.0.clone(), Job::new(JobKind::Snapshot, spec.name.as_str(), serde_json::to_string(&spec)?));
        let tearing =
            if spec.parameters.take_switch(ALLOW_TORN)? == Some(true) { Tearing::Allow } else { Tearing::Refuse };
        spec.parameters.finish()?;
        let (name, source, progress) = (spec.name, spec.source, job.progress.clone());
        let id = Manager::job_id(JobKind::Snapshot, name.as_str());
        let work = async move {
            let mut all = manager.catalog().await?.backups.into_iter();
            match all.find(|it| it.of.driver == manager.driver && it.of.name.as_deref() == Some(name.as_str())) {
                Some(earlier) if manager.is_of(&earlier, &source).await? => Ok(Some(earlier)),
                Some(_) => Err(Error::NameTaken { name, difference: "source" }),
                None => {
                    manager.store(&source, Occasion::Requested { name: name.as_str().into(), tearing }, &progress).await
                }
            }
        };
        self.0.backups.run(id.clone(), job, work).await?.map(as_snapshot).ok_or(Error::Busy(id))
    }

    /// Only those that someone asked for by name.
    async fn list_backups(&self, of: Option<VolumeId>, page: &Page, after: &str) -> Result<Listing<Snapshot>> {
        let mut all = self.0.catalog().await?.backups;
        all.retain(|it| it.of.driver == self.0.driver && it.of.name.is_some() && it.id.snapshot_id().as_str() > after);
        all.retain(|it| of.as_ref().is_none_or(|volume| *volume == it.of.volume));
        all.sort_by(|one, other| one.id.cmp(&other.id));
        page.fill(all.into_iter().map(as_snapshot).map(Ok), |snapshot| format!("{TOKEN}{}", snapshot.id))
    }
}

#[async_trait]
impl ControllerBackend for WithBackups {
    async fn create(&self, spec: VolumeSpec) -> Result<Volume> {
        self.0.create(spec).await
    }

    async fn delete(&self, id: VolumeId) -> Result<()> {
        self.0.before_backups(&id, None, || self.0.inner.delete(id.clone())).await
    }

    async fn attach(&self, id: VolumeId, node: NodeId, capability: Capability) -> Result<Context> {
        let attach = || self.0.inner.attach(id.clone(), node.clone(), capability.clone());
        self.0.before_backups(&id, Some(&node), attach).await
    }

    async fn validate(&self, id: VolumeId, requirements: Requirements) -> Result<Option<String>> {
        self.0.inner.validate(id, self.for_backend(requirements)?).await
    }

    async fn capacity(&self, requirements: Requirements, at: Option<Topology>) -> Result<Capacity> {
        self.0.inner.capacity(self.for_backend(requirements)?, at).await
    }

    async fn jobs(&self) -> Vec<JobInfo> {
        let Manager { inner, backups, restores, here, .. } = &*self.0;
        [inner.jobs().await, backups.running(here), restores.running(here)].concat()
    }

    async fn cancel_job(&self, kind: JobKind, subject: String) {
        match kind {
            JobKind::Backup | JobKind::Snapshot => self.0.backups.cancel(&Manager::job_id(kind, &subject)).await,
            JobKind::Volume => self.0.restores.cancel(&format!("{subject:?}")).await,
            _ => {}
        }
        self.0.inner.cancel_job(kind, subject).await;
    }

    async fn create_snapshot(&self, mut spec: SnapshotSpec) -> Result<Snapshot> {
        let is_backup = spec.parameters.clone().take_switch(AS_BACKUP)? == Some(true);
        spec.parameters.discard(AS_BACKUP);
        match (is_backup, self.0.kind.features().copies || self.0.repository.is_none()) {
            (true, _) => self.back_up(spec).await,
            (false, true) => self.0.inner.create_snapshot(spec).await,
            (false, false) => Err(Error::Unsupported(format!(
                "{} volumes have no snapshots of their own; give the parameter backup=true, or run `stowage backup create`",
                self.0.kind
            ))),
        }
    }

    async fn delete_snapshot(&self, id: SnapshotId) -> Result<()> {
        match BackupId::in_snapshot_id(id.as_str()) {
            Some(backup) => self.0.delete(vec![backup]).await,
            None if !self.0.kind.features().copies && self.0.repository.is_some() => Ok(()),
            None => self.0.inner.delete_snapshot(id).await,
        }
    }

    async fn get_snapshot(&self, id: SnapshotId) -> Result<Snapshot> {
        match BackupId::in_snapshot_id(id.as_str()) {
            Some(backup) => self.0.repository()?.ask(Lane::Quick, Describe(backup)).await.map(as_snapshot),
            None if !self.0.kind.features().copies && self.0.repository.is_some() => Err(Error::NoSnapshot(id)),
            None => self.0.inner.get_snapshot(id).await,
        }
    }

    async fn list_snapshots(&self, of: Option<VolumeId>, page: Page) -> Result<Listing<Snapshot>> {
        if self.0.repository.is_none() {
            return self.0.inner.list_snapshots(of, page).await;
        }
        if let Some(after) = page.token.as_ref().and_then(|token| token.strip_prefix(TOKEN)) {
            return self.list_backups(of, &page, after).await;
        }
        let own = match self.0.kind.features().copies {
            true => self.0.inner.list_snapshots(of.clone(), page.clone()).await?,
            false => page.token.as_ref().map_or(Ok(Listing::default()), |_| Err(Error::BadToken))?,
        };
        if own.next.is_some() {
            return Ok(own);
        }
        let room = page.limit.map(|limit| limit.get().saturating_sub(own.items.len()));
        let rest =
            self.list_backups(of, &Page { token: None, limit: room.and_then(|room| room.try_into().ok()) }, "").await?;
        Ok(match room {
            Some(0) => Listing { next: (!rest.items.is_empty()).then(|| TOKEN.into()), ..own },
            _ => Listing { items: own.items.into_iter().chain(rest.items).collect(), next: rest.next },
        })
    }

    async fn check_health(&self) -> Result<()> {
        self.0.inner.check_health().await
    }

    async fn get(&self, id: VolumeId) -> Result<Volume> {
        self.0.inner.get(id).await
    }

    async fn list(&self, page: Page) -> Result<Listing<Volume>> {
        self.0.inner.list(page).await
    }

    async fn survey_volumes(&self) -> Result<PartialList<Volume>> {
        self.0.inner.survey_volumes().await
    }

    async fn survey_snapshots(&self) -> Result<PartialList<Snapshot>> {
        self.0.inner.survey_snapshots().await
    }

    fn node_of(&self, id: &str) -> Option<NodeLabel> {
        self.0.inner.node_of(id)
    }

    fn is_foreign(&self, id: &VolumeId) -> bool {
        self.0.inner.is_foreign(id)
    }

    async fn used(&self, id: VolumeId) -> Result<Option<Size>> {
        self.0.inner.used(id).await
    }

    async fn pools(&self) -> Result<Vec<PoolUsage>> {
        self.0.inner.pools().await
    }

    async fn storage_nodes(&self) -> Result<Vec<NodeInfo>> {
        self.0.inner.storage_nodes().await
    }

    async fn expand(&self, id: VolumeId, size: SizeRange) -> Result<Expansion> {
        self.0.inner.expand(id, size).await
    }

    fn held_disks(&self) -> Option<&dyn HeldDisks> {
        self.0.inner.held_disks()
    }

    async fn detach(&self, id: VolumeId, node: Option<NodeId>) -> Result<()> {
        self.0.before_backups(&id, None, || self.0.inner.detach(id.clone(), node.clone())).await
    }

    async fn restore(&self, id: VolumeId, snapshot: SnapshotId) -> Result<Volume> {
        self.0.inner.restore(id, snapshot).await
    }

    async fn record_claim(&self, id: VolumeId, claim: String) -> Result<()> {
        self.0.inner.record_claim(id, claim).await
    }
}
