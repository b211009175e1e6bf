//! The parts of LINSTOR's replies that stowage reads.

mod definition;
pub mod property;
mod replica;

use std::collections::BTreeMap;

use serde::Deserialize;

pub use definition::{Definition, Progress, VolumeDefinition};
pub use replica::{Drbd, Replica, ReplicaVolume};

pub const KIB: u64 = 1024;

pub type Properties = BTreeMap<String, String>;

#[derive(Clone, Default, Deserialize)]
pub struct Flags(Vec<String>);

impl Flags {
    pub fn has_any(&self, wanted: &[&str]) -> bool {
        self.0.iter().any(|flag| wanted.contains(&flag.as_str()))
    }

    /// LINSTOR keeps what is deleted until every satellite has let go of it.
    pub fn is_deleted(&self) -> bool {
        self.has_any(&["DELETE", "DRBD_DELETE"])
    }
}

#[derive(Deserialize)]
pub struct Node {
    pub name: String,
    #[serde(default)]
    pub r#type: String,
    #[serde(default)]
    pub connection_status: String,
    #[serde(default)]
    pub props: Properties,
    #[serde(default)]
    pub flags: Flags,
}

impl Node {
    pub fn is_online(&self) -> bool {
        self.connection_status == "ONLINE"
    }
}

#[derive(Deserialize)]
pub struct StoragePool {
    pub storage_pool_name: String,
    pub node_name: String,
    pub provider_kind: String,
    /// In KiB.
    pub free_capacity: Option<i64>,
}

#[derive(Deserialize)]
pub struct Snapshot {
    pub name: String,
    pub resource_name: String,
    #[serde(default)]
    pub nodes: Vec<String>,
    #[serde(default)]
    pub flags: Flags,
    #[serde(default)]
    pub volume_definitions: Vec<VolumeDefinition>,
    #[serde(default)]
    pub snapshots: Vec<SnapshotOnNode>,
}

#[derive(Deserialize)]
pub struct SnapshotOnNode {
    /// In milliseconds.
    pub create_timestamp: Option<u64>,
}

impl Snapshot {
    pub fn has_failed(&self) -> bool {
        self.flags.has_any(&["FAILED_DEPLOYMENT", "FAILED_DISCONNECT"])
    }

    pub fn is_ready(&self) -> bool {
        self.flags.has_any(&["SUCCESSFUL"]) && !self.has_failed() && !self.flags.is_deleted()
    }
}

#[derive(Deserialize)]
pub struct Cloning {
    pub status: CloneStatus,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum CloneStatus {
    Complete,
    Failed,
    #[serde(other)]
    Cloning,
}
