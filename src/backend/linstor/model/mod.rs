//! The parts of LINSTOR's replies that stowage reads.

mod definition;
pub mod property;
mod replica;
mod snapshot;

use std::collections::BTreeMap;

use serde::Deserialize;

pub use definition::{Definition, Progress, VolumeDefinition};
pub use replica::{Drbd, Replica, ReplicaVolume};
pub use snapshot::{Backup, ShippingState, Snapshot};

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

    pub fn takes_replicas(&self) -> bool {
        let is_barred = self.props.get("AutoplaceTarget").is_some_and(|value| value.eq_ignore_ascii_case("false"));
        self.is_online() && !is_barred && !self.flags.has_any(&["EVICTED", "EVACUATE"])
    }
}

#[derive(Deserialize)]
pub struct StoragePool {
    pub storage_pool_name: String,
    pub node_name: String,
    pub provider_kind: String,
    /// In KiB.
    pub free_capacity: Option<i64>,
    pub total_capacity: Option<i64>,
    #[serde(default)]
    props: Properties,
}

impl StoragePool {
    pub fn has_disks(&self) -> bool {
        self.provider_kind != "DISKLESS"
    }

    /// The sizes of the volumes in it, whatever they have written.
    pub fn granted_kib(&self, replicas: &[Replica]) -> u64 {
        replicas.iter().filter(|one| one.is_on(&self.node_name)).map(|one| one.kib_in(self)).sum()
    }

    pub fn is_thin(&self) -> bool {
        self.provider_kind.ends_with("_THIN")
    }

    /// How many times its size may be granted, if the pool says.
    pub fn total_ratio(&self) -> Option<f64> {
        self.ratio("MaxTotalCapacityOversubscriptionRatio")
    }

    /// How many times its free space one volume may have, if the pool says.
    pub fn free_space_ratio(&self) -> Option<f64> {
        self.ratio("MaxFreeCapacityOversubscriptionRatio")
    }

    fn ratio(&self, property: &str) -> Option<f64> {
        self.props.get(property).or(self.props.get("MaxOversubscriptionRatio"))?.parse().ok()
    }

    pub fn share_used(&self) -> f64 {
        1.0 - self.free_capacity.unwrap_or(0) as f64 / self.total_capacity.unwrap_or(0).max(1) as f64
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
