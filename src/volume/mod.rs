//! What a volume is, whichever backend holds it.

mod backup;
mod backup_error;
mod capability;
mod capture;
mod contents;
mod controller;
mod description;
mod error;
mod features;
mod fence;
mod holder;
mod job;
mod jobs;
mod lock;
mod members;
mod moves;
mod names;
mod node;
mod orchestrator;
mod page;
mod parameters;
mod policy;
mod pool_name;
mod reference;
mod secret;
mod size;
mod thin;
mod topology;
mod transfer_error;

use std::collections::BTreeMap;
use std::time::SystemTime;

use secrecy::SecretString;
use serde::{Deserialize, Serialize};

pub use backup::{Backup, BackupId, BackupSource, Recipe, Restorer};
pub use backup_error::BackupError;
pub use capability::{Access, AccessMode, Capability};
pub use capture::{BackupAccess, CaptureTarget, NewDisk, Sink, View};
pub use contents::{CancelToken, Consistency, Contents, Data, Format, ReadFn, Reader, Tearing, WriteFn, Writer};
pub use controller::{ControllerBackend, PartialList, PoolUsage};
pub use description::{Binding, Birth, Description, VolumeType};
pub use error::{Error, ErrorKind, Peer, Refusal, Result, how_to_forget};
pub use features::Features;
pub use fence::{Fence, FenceStatus};
pub use holder::{HeldDisks, Holder, Release, UNFINISHED_IMPORT};
pub use job::{JobInfo, JobKind};
pub use jobs::{Job, Jobs};
pub use lock::{Guard, KeyedLock, LOCK_TIMEOUT, Mutex, uninterrupted};
pub use members::{Absence, Members, NodeInfo};
pub use moves::{Move, MoveId, MoveStatus, MovedItem, Moves, Order, Phase, Plan};
pub use names::{Name, NodeId, NodeLabel, SnapshotId, VolumeId, digest};
pub use node::{
    CONTESTED_MARK, Directory, Disk, ID_MARK, NodeBackend, NodeContext, OWNER_MARK, OpenVolume, PendingStep,
};
pub use orchestrator::{Adoption, Claim, ClaimObjects, Orchestrator, Workload};
pub use page::{Listing, Page};
pub use parameters::{
    ALLOW_TORN, CIPHERTEXT_PARAMETER, CLASS_PARAMETER, MANY_NODES, MOVE_ON_DRAIN, NFS_SQUASH, ORCHESTRATOR_PREFIX,
    Parameters, parse_switch,
};
pub use policy::{Policy, Retention, Schedule};
pub use pool_name::PoolName;
pub use reference::{Reference, Referent};
pub use secret::{MAX_SECRETS, secrets_in};
pub use size::{Size, SizeRange};
pub use thin::ThinDisk;
pub use topology::{Placement, Topology};
pub use transfer_error::TransferError;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Volume {
    pub id: VolumeId,
    /// Zero when it is not known.
    pub size: Size,
    pub origin: Option<ContentSource>,
    /// Empty when every node can use it.
    pub topology: Vec<Topology>,
    pub condition: Condition,
    /// The orchestrator keeps this and hands it to the node.
    #[serde(default, skip_serializing_if = "Context::is_empty")]
    pub context: Context,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attached_to: Vec<NodeId>,
    #[serde(rename = "profile", default, skip_serializing_if = "Description::is_empty")]
    pub description: Description,
    /// Two of Nomad's namespaces have asked for it. Only a pool's `get` can tell.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_contested: bool,
}

impl Volume {
    /// The one node that has its data.
    pub fn node(&self) -> Option<NodeLabel> {
        self.topology.first()?.node()
    }

    /// Where workloads can use it. A local volume for many nodes lies on one, and is served to all.
    pub fn reach(&self) -> &[Topology] {
        if self.description.many_nodes.is_some() && self.description.node.is_some() { &[] } else { &self.topology }
    }

    pub fn is_unfinished_import(&self) -> bool {
        matches!(&self.condition, Condition::Abnormal(problem) if problem.contains(UNFINISHED_IMPORT))
    }

    /// A healthy volume of which nothing else is known.
    pub fn new(id: VolumeId) -> Self {
        Self {
            id,
            size: Size(0),
            origin: None,
            topology: Vec::new(),
            condition: Condition::Healthy,
            context: [].into(),
            attached_to: Vec::new(),
            description: Description::default(),
            is_contested: false,
        }
    }
}

/// What a controller tells a node through the orchestrator.
pub type Context = std::collections::BTreeMap<String, String>;

/// Always complete: a backend reports no snapshot that is still being made.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: SnapshotId,
    pub source: VolumeId,
    pub size: Size,
    pub created: SystemTime,
    #[serde(rename = "profile", default, skip_serializing_if = "Description::is_empty")]
    pub description: Description,
}

/// What a volume was filled from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ContentSource {
    Snapshot(SnapshotId),
    Volume(VolumeId),
}

impl ContentSource {
    pub fn id(&self) -> &str {
        match self {
            Self::Snapshot(id) => id.as_str(),
            Self::Volume(id) => id.as_str(),
        }
    }

    pub fn missing(self) -> Error {
        match self {
            Self::Snapshot(id) => Error::NoSnapshot(id),
            Self::Volume(id) => Error::NoVolume(id),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    Healthy,
    Abnormal(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeSpec {
    pub name: Name,
    pub size: SizeRange,
    #[serde(rename = "usage")]
    pub requirements: Requirements,
    pub origin: Option<ContentSource>,
    pub placement: Placement,
}

/// How a volume is to be used and what it is to be like.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Requirements {
    pub capabilities: Vec<Capability>,
    pub parameters: Parameters,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotSpec {
    pub name: Name,
    pub source: VolumeId,
    pub parameters: Parameters,
    /// They stay in this process.
    #[serde(skip)]
    pub secrets: BTreeMap<String, SecretString>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Capacity {
    pub available: Size,
    pub largest_volume: Size,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Expansion {
    pub size: Size,
    /// Whether the node still has a device or a filesystem to grow.
    pub continues_on_node: bool,
}
