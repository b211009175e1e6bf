//! What a backend provides: [`Volumes`] to the controller service, [`Sources`] to the node service.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use secrecy::SecretString;

use super::{
    AccessMode, Capability, Capacity, Condition, Context, Error, Expansion, HeldDisks, Listing, NodeId, NodeLabel,
    Owner, Page, Result, Size, SizeRange, Snapshot, SnapshotId, SnapshotSpec, ThinDisk, Topology, Usage, Volume,
    VolumeId, VolumeSpec,
};
use crate::host::BlockDevice;
use crate::host::filesystem::{Allocation, FormatOptions, FsType};
use crate::host::mount::{Location, Mount, MountTable};

/// Every change is safe to repeat, and runs to its end even if the future is dropped.
#[async_trait]
pub trait Volumes: Send + Sync {
    /// The calls that belong to a feature fail unless the backend provides them.
    fn features(&self) -> Features {
        Features { attach: false, copies: true, capacity: true }
    }

    /// Fails, with the cause, while the backend cannot serve.
    async fn check_health(&self) -> Result<()>;

    /// Returns the volume of that name if there is one and it meets the spec.
    async fn create(&self, spec: VolumeSpec) -> Result<Volume>;

    /// Succeeds for a volume that is known not to exist, and never for one that merely cannot be found now.
    async fn delete(&self, id: VolumeId) -> Result<()>;

    async fn get(&self, id: VolumeId) -> Result<Volume>;

    async fn list(&self, page: Page) -> Result<Listing<Volume>>;

    /// The space that the volume's data takes up, where the backend can tell. It may have to read the whole volume.
    async fn used(&self, _id: VolumeId) -> Result<Option<Size>> {
        Ok(None)
    }

    /// Why the volume cannot be used this way, or `None` if it can.
    async fn objection(&self, id: VolumeId, usage: Usage) -> Result<Option<String>>;

    async fn capacity(&self, _usage: Usage, _at: Option<Topology>) -> Result<Capacity> {
        Err(Error::NotOffered("capacity"))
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

    /// From every node if none is named. Needs nothing of the node, which may be gone.
    async fn detach(&self, _id: VolumeId, _node: Option<NodeId>) -> Result<()> {
        Err(Error::NotOffered("attaching"))
    }

    /// Frees the volumes that a stopped node had mounted, and returns them. Fails while the node reaches the storage.
    /// The node may return afterwards.
    async fn release_node(&self, _node: NodeLabel, _absence: Absence) -> Result<Vec<VolumeId>> {
        Err(Error::Unsupported("only the shared backend holds volumes for a stopped node; run this there".into()))
    }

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

/// A process with no [`Volumes`] has nothing that could be unhealthy.
pub async fn check_health(volumes: Option<&dyn Volumes>) -> Result<()> {
    match volumes {
        Some(volumes) => volumes.check_health().await,
        None => Ok(()),
    }
}

/// What is known of a node that does not answer.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Absence {
    /// An operator has said that it is off.
    Off,
    /// It may only be cut off. It keeps its images, which a second writer would destroy.
    Unexplained,
}

#[derive(Clone, Copy)]
pub struct Features {
    pub attach: bool,
    /// Snapshots, restores and clones.
    pub copies: bool,
    pub capacity: bool,
}

pub struct NodeTraits {
    /// Whether the orchestrator is to stage volumes before it publishes them.
    pub stages: bool,
    pub max_volumes: Option<u32>,
}

/// What the orchestrator passes on to a node along with a volume's id.
#[derive(Default)]
pub struct Details {
    pub volume_context: Context,
    pub publish_context: Context,
    pub secrets: BTreeMap<String, SecretString>,
}

/// These calls block, but for the first.
pub trait Sources: Send + Sync {
    fn traits(&self) -> NodeTraits;

    fn topology(&self) -> Result<Option<Topology>>;

    /// Whether stowage gives volumes to a workload's group. If not, the kubelet does, and it spares no volume.
    fn applies_mount_group(&self) -> bool {
        false
    }

    /// Adds what the backend knows about how the volume must be mounted.
    fn complete(&self, _id: &VolumeId, capability: &Capability, _details: &Details) -> Result<Capability> {
        Ok(capability.clone())
    }

    /// Makes the volume's data available on this node, if it can be used with `capability`. Nothing else changes
    /// the volume while the source is held.
    fn open(&self, id: &VolumeId, capability: Option<&Capability>, details: &Details) -> Result<Source>;

    /// Like [`Self::open`], for growing a volume that is mounted here.
    fn open_mounted(&self, id: &VolumeId, capability: Option<&Capability>, details: &Details) -> Result<Source> {
        self.open(id, capability, details)
    }

    /// Called, while the source is held, before the volume is mounted at `point`. Fails if another node has it and
    /// `mode` does not allow that. `for_writer` is false for a staging path and for a read-only mount.
    fn announce_mount(&self, _id: &VolumeId, _point: &Path, _mode: AccessMode, _for_writer: bool) -> Result<()> {
        Ok(())
    }

    /// Tells this volume's mounts from another's without touching the storage, which may be gone. It is for a path that
    /// a caller has named, and in doubt takes the caller's word.
    fn is_mount_of(&self, id: &VolumeId, mount: &Mount) -> bool;

    /// The mounts that are known to be this volume's. A backend leaves out those that it is in doubt about.
    fn mounts_of<'a>(&self, id: &VolumeId, table: &'a MountTable) -> Vec<&'a Mount> {
        table.iter().filter(|mount| self.is_mount_of(id, mount)).collect()
    }

    /// Gives up whatever this node holds for the volume and no mount uses.
    fn release(&self, id: &VolumeId) -> Result<()>;

    fn condition(&self, id: &VolumeId) -> Result<Condition>;

    /// Whether the storage is known to answer, so that a volume that is abnormal can still be measured.
    fn is_responsive(&self) -> bool {
        false
    }

    /// A new path, on lasting storage, for the files that were found at `stray` instead of in the volume.
    fn shelter(&self, id: &VolumeId, stray: &Location) -> Result<PathBuf>;
}

pub enum Source {
    Directory(Directory),
    Disk(Box<dyn Disk>),
}

pub struct Directory {
    pub folder: File,
    pub size: Size,
    /// Whether the folder was there before stowage. Its files then keep their owners.
    pub is_foreign: bool,
    pub _lock: Box<dyn Send>,
}

/// A block device, and what the node must know to put a filesystem on it.
pub trait Disk: Send {
    fn device(&self) -> &BlockDevice;

    /// The filesystem that was asked for when the volume was made.
    fn filesystem(&self) -> Option<FsType>;

    fn format_options(&self) -> FormatOptions {
        FormatOptions::default()
    }

    fn owner(&self) -> Owner;

    fn allocation(&self) -> Allocation;

    /// `None` for a disk whose room, if it can lack any, this node cannot ask about.
    fn thin(&self) -> Option<&dyn ThinDisk> {
        None
    }

    /// Reserves again any space that formatting or growing gave back.
    fn restore_allocation(&self) -> Result<()> {
        Ok(())
    }

    /// Makes the device take up the size that the controller has given the volume.
    fn refresh_size(&self) -> Result<()> {
        Ok(())
    }

    /// The volume's size as the orchestrator counts it, which includes any header in front of the device.
    fn capacity(&self) -> Result<Size> {
        Ok(Size(self.device().size()?))
    }

    /// True only with proof that the device holds no data.
    fn is_blank(&self) -> Result<bool>;

    fn is_due(&self, chore: Chore) -> Result<bool>;

    /// Durable on return.
    fn set_due(&self, chore: Chore, due: bool) -> Result<()>;

    /// Keeps the device until [`Sources::release`], though nothing holds it open.
    fn keep_attached(&self) -> Result<()> {
        Ok(())
    }
}

/// Work on a disk that a kill may interrupt and the next stage must then do.
#[derive(Clone, Copy)]
pub enum Chore {
    /// The disk was proved blank and has held nothing since but what mkfs wrote.
    Format,
    /// The root folder has yet to get its owner.
    Owner,
    /// The filesystem was sound before a resize that may not have finished.
    Repair,
}
