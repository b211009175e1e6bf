//! What LINSTOR calls a resource: what one node has of a definition, with or without a disk.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{Flags, StoragePool};

#[derive(Deserialize)]
pub struct Replica {
    pub name: String,
    pub node_name: String,
    #[serde(default)]
    pub flags: Flags,
    #[serde(default)]
    pub props: super::Properties,
    /// `None` while its satellite is offline.
    state: Option<State>,
    layer_object: Option<Layer>,
    #[serde(default)]
    pub volumes: Vec<ReplicaVolume>,
    /// The name of its storage pool, if several nodes share that.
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
    storage_pool_name: Option<String>,
    /// Topmost first.
    #[serde(default)]
    layer_data_list: Vec<VolumeLayer>,
}

#[derive(Deserialize)]
struct VolumeLayer {
    data: Option<LayerSize>,
}

#[derive(Deserialize)]
struct LayerSize {
    /// Negative while it is not known.
    usable_size_kib: Option<i64>,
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

    /// A resource with no disk that is there for a user, and that a detach takes away.
    pub fn is_client(&self) -> bool {
        self.is_diskless() && !self.is_tiebreaker() && !self.flags.is_deleted()
    }

    pub fn holds_data(&self) -> bool {
        !self.is_diskless() && !self.flags.is_deleted()
    }

    /// Its satellite has set it up, and DRBD does not find it out of date.
    pub fn serves_data(&self) -> bool {
        self.holds_data() && self.is_online() && self.drbd().is_none_or(|drbd| drbd.promotion_score != Some(0))
    }

    /// The size of its volumes in a pool of its node, with the metadata of the layers above.
    pub fn kib_in(&self, pool: &StoragePool) -> u64 {
        let inside = self.volumes.iter().filter(|one| one.storage_pool_name.as_ref() == Some(&pool.storage_pool_name));
        let sizes = inside.filter_map(|volume| volume.layer_data_list.last()?.data.as_ref()?.usable_size_kib);
        sizes.filter_map(|size| u64::try_from(size).ok()).sum()
    }

    pub fn layer_names(&self) -> impl Iterator<Item = &str> {
        self.layers().map(|layer| layer.r#type.as_str())
    }

    fn layers(&self) -> impl Iterator<Item = &Layer> {
        std::iter::successors(self.layer_object.as_ref(), |layer| layer.children.first())
    }

    /// The DRBD state that the satellite reports. LINSTOR keeps an offline satellite's last report, which is left out.
    pub fn drbd(&self) -> Option<&Drbd> {
        self.layers().find_map(|layer| layer.drbd.as_ref()).filter(|_| self.is_online())
    }

    pub fn can_serve_other_nodes(&self) -> bool {
        self.layers().any(|layer| matches!(layer.r#type.as_str(), "DRBD" | "NVME"))
            || self.shared_name.as_ref().is_some_and(|name| !name.is_empty())
    }
}
