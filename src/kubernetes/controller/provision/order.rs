//! The record of a volume that may exist while its PersistentVolume does not.
//!
//! CSI finds a volume by name only through CreateVolume, so an order holds all that is needed to repeat the call, and
//! outlives the claim and the class. It is a ConfigMap in the controller's namespace: on the claim, its owner could
//! forge it. It names Secrets, and holds none.

use k8s_openapi::api::core::v1::{ConfigMap, ObjectReference, PersistentVolume};
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use kube::{Api, ResourceExt};
use serde::{Deserialize, Serialize};

use super::source::Source;
use crate::kubernetes::controller::context::Context;
use crate::kubernetes::controller::error::{Error, Result};
use crate::kubernetes::controller::secrets::Strings;
use crate::kubernetes::controller::topology::Segment;

const DRIVER_LABEL: &str = "stowage.csi/provisioning-for";
const ENTRY: &str = "order.json";

#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    pub claim: ObjectReference,
    /// The PersistentVolume to be, lacking what only the driver can tell.
    pub volume: PersistentVolume,
    pub parameters: Strings,
    pub source: Option<Source>,
    pub requisite: Vec<Segment>,
    pub preferred: Option<Segment>,
    /// The scheduler's choice, if the volume must be made there.
    pub pinned_to: Option<String>,
}

pub struct Orders {
    api: Api<ConfigMap>,
    driver: String,
}

impl Orders {
    pub fn new(context: &Context) -> Self {
        let api = Api::namespaced(context.client.clone(), &context.settings.namespace);
        Self { api, driver: context.settings.driver.clone() }
    }

    pub async fn get(&self, volume: &str) -> Result<Option<Order>> {
        self.api.get_opt(volume).await?.as_ref().map(decode).transpose()
    }

    pub async fn list(&self) -> Result<Vec<Order>> {
        let all = self.api.list(&ListParams::default().labels(&format!("{DRIVER_LABEL}={}", self.driver))).await?;
        let readable = |map| decode(map).inspect_err(|error| tracing::error!(%error, "skipping an order")).ok();
        Ok(all.iter().filter_map(readable).collect())
    }

    pub async fn add(&self, order: &Order) -> Result<()> {
        let labels = Some([(DRIVER_LABEL.into(), self.driver.clone())].into());
        let map = ConfigMap {
            metadata: ObjectMeta { name: Some(order.volume.name_any()), labels, ..Default::default() },
            data: Some([(ENTRY.into(), serde_json::json!(order).to_string())].into()),
            ..Default::default()
        };
        self.api.create(&PostParams::default(), &map).await?;
        Ok(())
    }

    pub async fn remove(&self, order: &Order) -> Result<()> {
        self.api.delete_opt(&order.volume.name_any(), &DeleteParams::default()).await?;
        Ok(())
    }
}

fn decode(map: &ConfigMap) -> Result<Order> {
    let text = map.data.as_ref().and_then(|data| data.get(ENTRY)).map_or("", String::as_str);
    serde_json::from_str(text).map_err(|cause| {
        let name = map.name_any();
        Error::unusable(format!("the controller's ConfigMap {name} cannot be read ({cause}); delete it to start again"))
    })
}
