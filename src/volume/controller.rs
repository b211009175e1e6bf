//! What a backend provides to the controller service.

use std::collections::BTreeSet;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{
    Capability, Capacity, Context, Error, Expansion, HeldDisks, JobInfo, JobKind, Listing, NodeId, NodeInfo, NodeLabel,
    Page, Requirements, Result, Size, SizeRange, Snapshot, SnapshotId, SnapshotSpec, Topology, Volume, VolumeId,
    VolumeSpec,
};

/// Every change is safe to repeat, and runs to its end even if the future is dropped. A method that belongs to a
/// feature fails by default.
#[async_trait]
pub trait ControllerBackend: Send + Sync {
    /// Fails, with the cause, while the backend cannot serve.
    async fn check_health(&self) -> Result<()>;

    /// Returns the volume of that name if there is one and it meets the spec.
    async fn create(&self, spec: VolumeSpec) -> Result<Volume>;

    /// Succeeds for a volume that is known not to exist, and never for one that merely cannot be found now.
    async fn delete(&self, id: VolumeId) -> Result<()>;

    async fn get(&self, id: VolumeId) -> Result<Volume>;

    async fn list(&self, page: Page) -> Result<Listing<Volume>>;

    /// All the volumes that can be listed now. Unlike `list`, it succeeds while a node is down.
    async fn survey_volumes(&self) -> Result<PartialList<Volume>> {
        self.list(Page::default()).await.map(PartialList::from)
    }

    async fn survey_snapshots(&self) -> Result<PartialList<Snapshot>> {
        self.list_snapshots(None, Page::default()).await.map(PartialList::from)
    }

    /// The one node that has the volume or snapshot, if its id says so.
    fn node_of(&self, _id: &str) -> Option<NodeLabel> {
        None
    }

    /// Whether the id names data that stowage did not make, and never deletes.
    fn is_foreign(&self, _id: &VolumeId) -> bool {
        false
    }

    /// The space that the volume's data takes up, where the backend can tell. It may have to read the whole volume.
    async fn used(&self, _id: VolumeId) -> Result<Option<Size>> {
        Ok(None)
    }

    /// Why the volume cannot be used this way, or `None` if it can.
    async fn validate(&self, id: VolumeId, requirements: Requirements) -> Result<Option<String>>;

    async fn capacity(&self, _requirements: Requirements, _at: Option<Topology>) -> Result<Capacity> {
        Err(Error::NotOffered("capacity"))
    }

    /// The pools of the nodes that answer. It is empty where space has no end that stowage can see.
    async fn pools(&self) -> Result<Vec<PoolUsage>> {
        Ok(Vec::new())
    }

    /// The nodes of a storage system that has its own. They need not run stowage.
    async fn storage_nodes(&self) -> Result<Vec<NodeInfo>> {
        Ok(Vec::new())
    }

    /// Never shrinks a volume.
    async fn expand(&self, id: VolumeId, size: SizeRange) -> Result<Expansion>;

    /// Makes the volume appear on a node, and returns what the node needs to find it.
    async fn attach(&self, _id: VolumeId, _node: NodeId, _capability: Capability) -> Result<Context> {
        Err(Error::NotOffered("attaching"))
    }

    /// `None` unless the backend attaches.
    fn held_disks(&self) -> Option<&dyn HeldDisks> {
        None
    }

    /// Detaches from every node if none is named. This works even if the node is gone.
    async fn detach(&self, _id: VolumeId, _node: Option<NodeId>) -> Result<()> {
        Err(Error::NotOffered("attaching"))
    }

    /// Puts a volume that is not in use back to one of its snapshots, whole or not at all. It keeps its id and its size.
    async fn restore(&self, _id: VolumeId, _snapshot: SnapshotId) -> Result<Volume> {
        Err(Error::Unsupported(
            "only a volume in a pool is restored in place; make a new volume from the snapshot".into(),
        ))
    }

    /// Notes which claim a volume has been given to, as `namespace/name`, if the backend's records can change.
    async fn record_claim(&self, _id: VolumeId, _claim: String) -> Result<()> {
        Ok(())
    }

    /// The jobs that are running, on the nodes that answer.
    async fn jobs(&self) -> Vec<JobInfo> {
        Vec::new()
    }

    /// Stops the job, if it runs. Calls that wait for it fail with [`Error::Cancelled`], and nothing is left of it.
    async fn cancel_job(&self, _kind: JobKind, _subject: String) {}

    async fn create_snapshot(&self, _spec: SnapshotSpec) -> Result<Snapshot> {
        Err(Error::NotOffered("snapshots"))
    }

    async fn delete_snapshot(&self, _id: SnapshotId) -> Result<()> {
        Err(Error::NotOffered("snapshots"))
    }

    async fn get_snapshot(&self, _id: SnapshotId) -> Result<Snapshot> {
        Err(Error::NotOffered("snapshots"))
    }

    async fn list_snapshots(&self, _of: Option<VolumeId>, _page: Page) -> Result<Listing<Snapshot>> {
        Err(Error::NotOffered("snapshots"))
    }
}

/// The names of the fields are those of `--output json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PoolUsage {
    /// `None` for a pool that all nodes share.
    pub node: Option<NodeLabel>,
    pub name: String,
    pub size_bytes: Size,
    /// The sum of its volumes' sizes.
    pub granted_bytes: Size,
    /// By anything, on a filesystem that has other uses too.
    pub used_bytes: Size,
    pub free_bytes: Size,
    /// What is left for new volumes. `None` where that depends on their class.
    pub grantable_bytes: Option<Size>,
    /// Why it cannot be used. Its figures are then zero.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

pub struct PartialList<T> {
    pub items: Vec<T>,
    /// Why there may be more.
    pub gaps: Vec<Error>,
    /// The nodes that gave a list from their own pools. `None` where one list has everything.
    pub nodes: Option<BTreeSet<NodeLabel>>,
}

impl<T> From<Listing<T>> for PartialList<T> {
    fn from(all: Listing<T>) -> Self {
        Self { items: all.items, gaps: Vec::new(), nodes: None }
    }
}
