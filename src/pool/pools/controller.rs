//! A node's pools as the controller sees them.

use std::time::Duration;

use async_trait::async_trait;

use super::Pools;
use crate::pool::catalog::Overview;
use crate::pool::{EntryKind, Key, Standing, Wire};
use crate::volume::{
    BackupId, Capacity, ControllerBackend, Error, Expansion, JobInfo, JobKind, Listing, NodeLabel, Page, PoolUsage,
    Requirements, Result, Size, SizeRange, Snapshot, SnapshotId, SnapshotSpec, Topology, Volume, VolumeId, VolumeSpec,
};

/// Less than a peer waits for the answer, or one hung pool would make the whole node seem hung.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(2);

/// What a node knows about one key.
pub struct KeyState {
    pub has_it: bool,
    pub is_superseded: bool,
    /// In the default pool.
    pub free: Size,
    pub overview: Overview,
    pub standing: Standing,
}

impl Pools {
    pub async fn survey(&self, key: Key) -> Result<KeyState> {
        // In this order, an entry that is finished meanwhile shows in one answer or the other.
        let mut overview = self.home.overview(key.clone()).await?;
        let (mut has_it, free) = self.home.survey(key.clone()).await?;
        let mut standing = self.home.standing(key.clone()).await?;
        let holder = if has_it { self.find(&key).await? } else { self.home.clone() };
        if holder.home().is_none() {
            let is_superseded = has_it && holder.is_superseded(key).await?;
            return Ok(KeyState { has_it, is_superseded, free, overview, standing });
        }
        let wanted = key.clone();
        let found = holder.read(move |root| {
            let is_busy = root.unfinished()?.contains(&wanted);
            let former_nodes = root.read(&wanted).ok().flatten().map(|entry| entry.record.former_nodes);
            Ok((is_busy, root.holds(&wanted)?, former_nodes.unwrap_or_default(), root.is_superseded(&wanted)?))
        });
        // While its pool cannot say, the pointer is believed.
        let mut is_superseded = false;
        if let Ok(Ok(found)) = tokio::time::timeout(SURVEY_TIMEOUT, found).await {
            (overview.is_busy, has_it, standing.former_nodes, is_superseded) = found;
        }
        Ok(KeyState { has_it, is_superseded, free, overview, standing })
    }
}

#[async_trait]
impl ControllerBackend for Pools {
    /// An extra pool's trouble is no reason to restart the driver.
    async fn check_health(&self) -> Result<()> {
        self.home.read(|root| root.pool.scope().check_node_id(&root.folder)).await
    }

    fn node_of(&self, id: &str) -> Option<NodeLabel> {
        Key::node_in(id)
    }

    fn is_foreign(&self, id: &VolumeId) -> bool {
        self.home.folder(id).is_some()
    }

    async fn create(&self, spec: VolumeSpec) -> Result<Volume> {
        let pool = self.pool_for(&spec).await?;
        let Some(origin) = spec.origin.clone().filter(|origin| BackupId::in_origin(Some(origin)).is_none()) else {
            return pool.create(spec).await;
        };
        let source = self.find(origin.id()).await?;
        if source.name() == pool.name() {
            return pool.create(spec).await;
        }
        let runtime = tokio::runtime::Handle::current();
        pool.create_from_peer(spec, move |progress| {
            let (sending, receiving) = Wire::pair(Default::default(), progress)?;
            runtime.spawn(async move { source.send_copy(origin, sending).await });
            Ok(receiving)
        })
        .await
    }

    async fn delete(&self, id: VolumeId) -> Result<()> {
        self.find(&id).await?.delete(id).await
    }

    async fn get(&self, id: VolumeId) -> Result<Volume> {
        self.find(&id).await?.get(id).await
    }

    async fn list(&self, page: Page) -> Result<Listing<Volume>> {
        self.list_volumes(page).await
    }

    async fn used(&self, id: VolumeId) -> Result<Option<Size>> {
        self.find(&id).await?.used(id).await
    }

    async fn validate(&self, id: VolumeId, requirements: Requirements) -> Result<Option<String>> {
        self.find(&id).await?.validate(id, requirements).await
    }

    /// A node that lacks the pool has no room in it.
    async fn capacity(&self, requirements: Requirements, at: Option<Topology>) -> Result<Capacity> {
        let name = self.asked_for(&requirements.parameters)?.unwrap_or_default();
        match async { self.named(&name)?.capacity(requirements, at).await }.await {
            Err(Error::NoPool { .. }) => Ok(Capacity::default()),
            outcome => outcome,
        }
    }

    async fn pools(&self) -> Result<Vec<PoolUsage>> {
        self.usages().await
    }

    async fn expand(&self, id: VolumeId, size: SizeRange) -> Result<Expansion> {
        self.find(&id).await?.expand(id, size).await
    }

    /// A snapshot lies in its volume's pool. A retry goes to where it was made, whatever has become of the volume.
    async fn create_snapshot(&self, spec: SnapshotSpec) -> Result<Snapshot> {
        let key = Key::new(EntryKind::Snapshots, &spec.name);
        let mut pool = self.find(&key).await?;
        if self.has_extras() && !pool.read(move |root| root.holds(&key)).await? {
            pool = self.find(&spec.source).await?;
        }
        pool.create_snapshot(spec).await
    }

    async fn restore(&self, id: VolumeId, snapshot: SnapshotId) -> Result<Volume> {
        self.find(&id).await?.restore(id, snapshot).await
    }

    async fn record_claim(&self, id: VolumeId, claim: String) -> Result<()> {
        self.find(&id).await?.record_claim(id, claim).await
    }

    async fn jobs(&self) -> Vec<JobInfo> {
        self.home.jobs.running(self.home.node())
    }

    async fn cancel_job(&self, kind: JobKind, subject: String) {
        self.home.cancel_job(kind, subject).await;
    }

    async fn delete_snapshot(&self, id: SnapshotId) -> Result<()> {
        self.find(&id).await?.delete_snapshot(id).await
    }

    async fn get_snapshot(&self, id: SnapshotId) -> Result<Snapshot> {
        self.find(&id).await?.get_snapshot(id).await
    }

    async fn list_snapshots(&self, of: Option<VolumeId>, page: Page) -> Result<Listing<Snapshot>> {
        self.list_all_snapshots(of, page).await
    }
}
