//! The little of a Node that failover reads, and the two changes that it makes to one.

use k8s_openapi::api::core::v1::{ObjectReference, Taint};
use kube::api::ObjectMeta;
use kube::{Api, Client, ResourceExt};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::kubernetes::controller::{Result, metadata::merge, resource::cluster_resource, status};
use crate::volume::VolumeId;

/// Several controllers write to a Node just when it fails.
const TRIES: usize = 5;

cluster_resource!(Node, "", "v1", "nodes");

/// Without the list of images and the rest of the status, which are large.
#[derive(Clone, Debug, Deserialize)]
pub struct Node {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Spec {
    taints: Vec<Taint>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    conditions: Vec<Condition>,
    volumes_in_use: Vec<String>,
}

#[derive(Clone, Debug, Deserialize)]
struct Condition {
    r#type: String,
    status: String,
}

impl Node {
    pub fn is_ready(&self) -> bool {
        self.status.conditions.iter().any(|condition| condition.r#type == "Ready" && condition.status == "True")
    }

    pub fn is_tainted_by(&self, driver: &str) -> bool {
        self.spec.taints.iter().any(|taint| taint.key == taint_key(driver))
    }

    pub fn uses(&self, driver: &str, volume: &VolumeId) -> bool {
        self.status.volumes_in_use.contains(&unique_name(driver, volume))
    }
}

pub fn taint_key(driver: &str) -> String {
    format!("{}/lost", driver.to_lowercase())
}

/// What the kubelet calls a volume in a node's status.
fn unique_name(driver: &str, volume: &VolumeId) -> String {
    format!("kubernetes.io/csi/{driver}^{volume}")
}

/// One Node, which may have been deleted.
pub struct NodeApi<'a> {
    api: Api<Node>,
    driver: &'a str,
    name: &'a str,
}

impl<'a> NodeApi<'a> {
    pub fn new(client: Client, driver: &'a str, name: &'a str) -> Self {
        Self { api: Api::all(client), driver, name }
    }

    /// Uses the name as the uid, as the kubelet does, because `kubectl describe node` looks for that.
    pub fn reference(&self) -> ObjectReference {
        let (api_version, kind, name) = (Some("v1".into()), Some("Node".into()), Some(self.name.to_owned()));
        ObjectReference { api_version, kind, uid: name.clone(), name, ..Default::default() }
    }

    pub async fn get(&self) -> Result<Option<Node>> {
        Ok(self.api.get_opt(self.name).await?)
    }

    /// Returns whether the Node was changed.
    pub async fn set_tainted(&self, is_wanted: bool) -> Result<bool> {
        let own = Taint { key: taint_key(self.driver), effect: "NoSchedule".into(), ..Default::default() };
        self.change(|node| {
            let others = node.spec.taints.iter().filter(|taint| taint.key != own.key);
            let taints: Vec<_> = others.chain(is_wanted.then_some(&own)).collect();
            (node.is_tainted_by(self.driver) != is_wanted).then(|| json!({ "spec": { "taints": taints } }))
        })
        .await
    }

    /// Reports these volumes as unmounted, since the attach/detach controller would wait six minutes for the kubelet.
    pub async fn report_unused(&self, volumes: &[&VolumeId]) -> Result<()> {
        let unused: Vec<_> = volumes.iter().map(|volume| unique_name(self.driver, volume)).collect();
        let change = |node: &Node| {
            let kept: Vec<_> = node.status.volumes_in_use.iter().filter(|name| !unused.contains(name)).collect();
            (kept.len() < node.status.volumes_in_use.len()).then(|| json!({ "status": { "volumesInUse": kept } }))
        };
        self.change(change).await.map(drop)
    }

    /// A patch replaces a whole list, so it holds only for the version that it was made from.
    async fn change(&self, patch_for: impl Fn(&Node) -> Option<Value>) -> Result<bool> {
        let mut tries = 1..TRIES;
        loop {
            let Some(node) = self.get().await? else { return Ok(false) };
            let Some(mut patch) = patch_for(&node) else { return Ok(false) };
            patch["metadata"] = json!({ "resourceVersion": node.resource_version() });
            let outcome = match patch.get("status") {
                Some(_) => status::patch(&self.api, &node, patch).await,
                None => merge(&self.api, self.name, patch).await,
            };
            match outcome {
                Err(error) if error.is_conflict() && tries.next().is_some() => {}
                outcome => return outcome.map(|_| true),
            }
        }
    }
}
