//! The parts of LINSTOR's replies that stowage reads, and the properties that it shares with the upstream driver.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::volume::Size;

pub const KIB: u64 = 1024;

pub type Properties = BTreeMap<String, String>;

pub mod property {
    /// Written last. Upstream takes a volume for finished if the value starts with `linstor-csi`.
    pub const COMPLETED_BY: &str = "Aux/csi-provisioning-completed-by";
    /// Written first and removed last. A restore copies `COMPLETED_BY` from its source, so that alone proves nothing.
    pub const UNFINISHED: &str = "Aux/stowage-unfinished";
    pub const ORIGIN: &str = "Aux/stowage-origin";
    /// JSON, from upstream's first releases.
    pub const LEGACY: &str = "Aux/csi-volume-annotations";
    pub const CLAIM_NAME: &str = "Aux/csi.storage.k8s.io/pvc/name";
    pub const CLAIM_NAMESPACE: &str = "Aux/csi.storage.k8s.io/pvc/namespace";
    /// On each volume of a consistency group.
    pub const MEMBER: &str = "Aux/csi-volume-name";
    pub const CREATED_FOR: &str = "Aux/csi-created-for";
    pub const FILESYSTEM: &str = "FileSystem/Type";
    pub const FORMAT_OPTIONS: &str = "FileSystem/MkfsParams";
    pub const QUORUM: &str = "DrbdOptions/Resource/quorum";
    pub const TWO_PRIMARIES: &str = "DrbdOptions/Net/allow-two-primaries";
}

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

/// A resource definition.
#[derive(Deserialize)]
pub struct Definition {
    pub name: String,
    #[serde(default)]
    pub resource_group_name: String,
    #[serde(default)]
    pub props: Properties,
    #[serde(default)]
    pub flags: Flags,
    #[serde(default)]
    volume_definitions: Vec<VolumeDefinition>,
}

#[derive(Clone, Deserialize)]
pub struct VolumeDefinition {
    pub volume_number: u16,
    size_kib: u64,
    #[serde(default, alias = "volume_definition_props")]
    pub props: Properties,
    #[serde(default)]
    pub flags: Flags,
}

impl VolumeDefinition {
    pub fn size(&self) -> Size {
        Size(self.size_kib.saturating_mul(KIB))
    }

    /// LINSTOR stores the size first, and keeps this flag until every replica has it.
    pub fn is_resizing(&self) -> bool {
        self.flags.has_any(&["RESIZE"])
    }

    pub fn is_member(&self) -> bool {
        self.props.contains_key(property::MEMBER)
    }

    /// Any other is the state of upstream's NFS server.
    pub fn is_csi_volume(&self) -> bool {
        self.volume_number == 0 || self.is_member()
    }
}

impl Definition {
    pub fn property(&self, name: &str) -> Option<&str> {
        self.props.get(name).map(String::as_str)
    }

    pub fn volumes(&self) -> impl DoubleEndedIterator<Item = &VolumeDefinition> {
        self.volume_definitions.iter().filter(|volume| !volume.flags.is_deleted() && !self.flags.is_deleted())
    }

    pub fn volume(&self, number: u16) -> Option<&VolumeDefinition> {
        self.volumes().find(|volume| volume.volume_number == number)
    }

    pub fn is_unfinished(&self) -> bool {
        self.props.contains_key(property::UNFINISHED) || self.flags.has_any(&["CLONING"])
    }

    /// No driver can have given out its id. One that is unfinished but marked as completed may be a restore that is
    /// under way, or a volume that upstream finished and that holds data by now.
    pub fn is_unborn(&self) -> bool {
        self.is_unfinished() && !self.props.contains_key(property::COMPLETED_BY)
    }

    pub fn is_made_by_a_driver(&self) -> bool {
        [property::COMPLETED_BY, property::UNFINISHED, property::LEGACY].iter().any(|key| self.props.contains_key(*key))
    }

    pub fn filesystem<'a>(&'a self, volume: &'a VolumeDefinition) -> Option<&'a str> {
        volume.props.get(property::FILESYSTEM).map(String::as_str).or_else(|| self.property(property::FILESYSTEM))
    }
}

/// A resource: what one node has of a definition, with or without a disk.
#[derive(Deserialize)]
pub struct Replica {
    pub name: String,
    pub node_name: String,
    #[serde(default)]
    pub flags: Flags,
    /// `None` while its satellite is offline.
    state: Option<State>,
    layer_object: Option<Layer>,
    #[serde(default)]
    pub volumes: Vec<ReplicaVolume>,
    /// Of a storage pool that several nodes reach.
    pub shared_name: Option<String>,
}

#[derive(Deserialize)]
struct State {
    in_use: Option<bool>,
}

#[derive(Deserialize)]
struct Layer {
    r#type: String,
    drbd: Option<Drbd>,
    #[serde(default)]
    children: Vec<Layer>,
}

#[derive(Deserialize)]
pub struct Drbd {
    #[serde(default)]
    connections: BTreeMap<String, Link>,
    /// It has quorum and up-to-date data within reach, and knows of no primary.
    pub may_promote: Option<bool>,
    /// Zero without quorum or up-to-date data.
    pub promotion_score: Option<i32>,
}

#[derive(Deserialize)]
struct Link {
    #[serde(default)]
    connected: bool,
}

#[derive(Deserialize)]
pub struct ReplicaVolume {
    pub volume_number: u16,
    pub device_path: Option<String>,
    pub state: Option<DiskState>,
}

#[derive(Deserialize)]
pub struct DiskState {
    pub disk_state: Option<String>,
}

impl Drbd {
    /// Each peer, and whether it is connected.
    pub fn peers(&self) -> impl Iterator<Item = (&str, bool)> {
        self.connections.iter().map(|(peer, link)| (peer.as_str(), link.connected))
    }
}

impl Replica {
    pub fn is_on(&self, node: &str) -> bool {
        self.node_name.eq_ignore_ascii_case(node)
    }

    pub fn is_online(&self) -> bool {
        self.state.is_some()
    }

    pub fn is_in_use(&self) -> bool {
        self.state.as_ref().is_some_and(|state| state.in_use == Some(true))
    }

    pub fn is_diskless(&self) -> bool {
        self.flags.has_any(&["DISKLESS", "DRBD_DISKLESS", "NVME_INITIATOR"])
    }

    pub fn is_tiebreaker(&self) -> bool {
        self.flags.has_any(&["TIE_BREAKER"])
    }

    pub fn holds_data(&self) -> bool {
        !self.is_diskless() && !self.flags.is_deleted()
    }

    /// Its satellite has set it up, and DRBD does not find it out of date.
    pub fn serves_data(&self) -> bool {
        self.holds_data() && self.is_online() && self.drbd().is_none_or(|drbd| drbd.promotion_score != Some(0))
    }

    fn layers(&self) -> impl Iterator<Item = &Layer> {
        std::iter::successors(self.layer_object.as_ref(), |layer| layer.children.first())
    }

    /// What its satellite says of DRBD. An offline one's last word stays in LINSTOR, and is left out here.
    pub fn drbd(&self) -> Option<&Drbd> {
        self.layers().find_map(|layer| layer.drbd.as_ref()).filter(|_| self.is_online())
    }

    pub fn can_serve_other_nodes(&self) -> bool {
        self.layers().any(|layer| matches!(layer.r#type.as_str(), "DRBD" | "NVME"))
            || self.shared_name.as_ref().is_some_and(|name| !name.is_empty())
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
