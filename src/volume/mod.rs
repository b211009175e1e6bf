//! What a volume is, whichever backend holds it.

mod backend;
mod capability;
mod error;
mod fence;
mod holder;
mod names;
mod owner;
mod page;
mod parameters;
mod profile;
mod queue;
mod size;
mod thin;
mod topology;

use std::time::SystemTime;

pub use backend::{
    Absence, Chore, Details, Directory, Disk, Features, NodeTraits, Source, Sources, Volumes, check_health,
};
pub use capability::{Access, AccessMode, Capability};
pub use error::{Error, ErrorKind, FORGET, Result};
pub use fence::{Fence, Standing};
pub use holder::{HeldDisks, Holder, Release, UNFINISHED_IMPORT};
pub use names::{Name, NodeId, NodeLabel, SnapshotId, VolumeId, digest};
pub use owner::Owner;
pub use page::{Listing, Page};
pub use parameters::{Parameters, parse_switch};
pub use profile::{Form, Profile};
pub use queue::{PATIENCE, Queues, Turn, uninterrupted};
pub use size::{Size, SizeRange};
pub use thin::ThinDisk;
pub use topology::{Placement, Topology};

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Volume {
    pub id: VolumeId,
    /// Zero when it is not known.
    pub size: Size,
    pub origin: Option<Origin>,
    /// Empty when every node can use it.
    pub topology: Vec<Topology>,
    pub condition: Condition,
    /// The orchestrator keeps this and hands it to the node.
    #[serde(default, skip_serializing_if = "Context::is_empty")]
    pub context: Context,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attached_to: Vec<NodeId>,
    #[serde(default, skip_serializing_if = "Profile::is_empty")]
    pub profile: Profile,
    /// Two of Nomad's namespaces have asked for it. Only a pool's `get` can tell.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_contested: bool,
}

impl Volume {
    /// A healthy volume of which nothing else is known.
    pub fn new(id: VolumeId) -> Self {
        let (topology, attached_to) = (Vec::new(), Vec::new());
        Self {
            id,
            size: Size(0),
            origin: None,
            topology,
            condition: Condition::Healthy,
            context: [].into(),
            attached_to,
            profile: Profile::default(),
            is_contested: false,
        }
    }
}

/// What a controller tells a node through the orchestrator.
pub type Context = std::collections::BTreeMap<String, String>;

/// Always complete: a backend reports no snapshot that is still being made.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Snapshot {
    pub id: SnapshotId,
    pub source: VolumeId,
    pub size: Size,
    pub created: SystemTime,
    #[serde(default, skip_serializing_if = "Profile::is_empty")]
    pub profile: Profile,
}

/// What a volume was filled from.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Snapshot(SnapshotId),
    Volume(VolumeId),
}

impl Origin {
    pub fn missing(self) -> Error {
        match self {
            Self::Snapshot(id) => Error::NoSnapshot(id),
            Self::Volume(id) => Error::NoVolume(id),
        }
    }
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    Healthy,
    Abnormal(String),
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct VolumeSpec {
    pub name: Name,
    pub size: SizeRange,
    pub usage: Usage,
    pub origin: Option<Origin>,
    pub placement: Placement,
}

/// How a volume is to be used and what it is to be like.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Usage {
    pub capabilities: Vec<Capability>,
    pub parameters: Parameters,
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct SnapshotSpec {
    pub name: Name,
    pub source: VolumeId,
    pub parameters: Parameters,
}

#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Capacity {
    pub available: Size,
    pub largest_volume: Size,
}

#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Expansion {
    pub size: Size,
    /// Whether the node still has a device or a filesystem to grow.
    pub continues_on_node: bool,
}
