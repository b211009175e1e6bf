//! The record of a volume that may exist while its PersistentVolume does not.
//!
//! CSI finds a volume by name only through CreateVolume, so an order holds all that is needed to repeat the call, and
//! outlives the claim and the class. It is a ConfigMap in the controller's namespace: on the claim, its owner could
//! forge it. It names Secrets, and holds none.

use k8s_openapi::api::core::v1::{ConfigMap, ObjectReference, PersistentVolume};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::source::Source;
use crate::kubernetes::controller::{
    Error, Result, Settings, Strings,
    records::{Records, entry},
    secrets::is_object_name,
    topology::Segment,
};

const DRIVER_LABEL: &str = "stowage.csi/provisioning-for";
const ENTRY: &str = "order.json";

#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    pub claim: ObjectReference,
    /// The future PersistentVolume, without the fields that the driver fills in.
    pub volume: PersistentVolume,
    pub parameters: Strings,
    pub source: Option<Source>,
    pub requisite: Vec<Segment>,
    pub preferred: Option<Segment>,
    /// The scheduler's choice, if the volume must be made there.
    pub pinned_to: Option<String>,
}

pub struct Orders(Records);

impl Orders {
    pub fn new(client: &kube::Client, settings: &Settings) -> Self {
        Self(Records::through(client.clone(), settings, DRIVER_LABEL))
    }

    pub async fn get(&self, volume: &str) -> Result<Option<Order>> {
        self.0.api.get_opt(volume).await?.as_ref().map(decode).transpose()
    }

    /// `volume` is any text.
    pub async fn has(&self, volume: &str) -> Result<bool> {
        Ok(is_object_name(volume) && self.0.has(volume).await?)
    }

    pub async fn list(&self) -> Result<Vec<Order>> {
        let readable = |map| decode(&map).inspect_err(|error| tracing::error!(%error, "skipping an order")).ok();
        Ok(self.0.list().await?.into_iter().filter_map(readable).collect())
    }

    pub async fn add(&self, order: &Order) -> Result<()> {
        self.0.add(order.volume.name_any(), [(ENTRY.into(), serde_json::json!(order).to_string())].into()).await
    }

    pub async fn remove(&self, order: &Order) -> Result<()> {
        self.0.remove(&order.volume.name_any()).await
    }
}

fn decode(map: &ConfigMap) -> Result<Order> {
    serde_json::from_str(&entry(map, ENTRY).unwrap_or_default()).map_err(|cause| {
        let name = map.name_any();
        Error::unusable(format!("the controller's ConfigMap {name} cannot be read ({cause}); delete it to start again"))
    })
}
