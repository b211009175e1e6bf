//! Takes a PersistentVolume out of the cluster, and puts it back under its own name, as it was or for a moved volume.
//!
//! Neither the handle nor the node affinity of a PersistentVolume can be changed. While it is away its claim is Lost,
//! so the scheduler places no pod that uses it. A ConfigMap holds the object from before the first change until after
//! the last, and each step is decided from what the API server has, so any controller can go on after a kill.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolume, PersistentVolumeClaim};
use kube::api::{DeleteParams, ObjectMeta, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::events::Events;
use super::metadata::{annotate, annotation, is_deleted, merge, short_hash};
use super::records::{Records, entry};
use super::summary::claim::SELECTED_NODE;
use super::summary::volume::{claim_of, own_source};
use super::{Error, Result, Settings, manifest, quantity};
use crate::csi::proto;
use crate::pool::Key;

const DRIVER_LABEL: &str = "stowage.csi/moving-for";
const ENTRY: &str = "volume.json";
const RETAIN: &str = "Retain";
/// Is on a claim while its PersistentVolume is away.
pub const MOVING: &str = "stowage.csi/moving";
const EXPLANATION: &str = "The volume is moving to another node. The claim is Lost until then, and its data is safe";
/// How long Kubernetes is given to notice a PersistentVolume that is back. Later is slower, and no less safe.
const BINDING_TIME: Duration = Duration::from_secs(3);
const BETWEEN_LOOKS: Duration = Duration::from_millis(50);

/// A PersistentVolume as it was before it was parked.
pub struct Parked {
    pub volume: PersistentVolume,
    pub handle: String,
}

/// Where a volume is now.
pub struct Destination {
    pub volume: proto::Volume,
    /// The name of the Node object.
    pub node: Option<String>,
}

pub struct Parking {
    client: Client,
    volumes: Api<PersistentVolume>,
    records: Records,
    events: Events,
    driver: String,
}

impl Parking {
    pub fn new(client: &Client, settings: &Settings) -> Self {
        Self {
            client: client.clone(),
            volumes: Api::all(client.clone()),
            records: Records::through(client.clone(), settings, DRIVER_LABEL),
            events: Events::new(client.clone(), settings),
            driver: settings.driver.clone(),
        }
    }

    /// Finds a volume by the id that it has on any node.
    pub async fn get(&self, id: &str) -> Result<Option<Parked>> {
        self.records.api.get_opt(&self.record_name(id)).await?.map(|record| self.decode(&record)).transpose()
    }

    pub async fn list(&self) -> Result<Vec<Parked>> {
        self.records.list().await?.iter().map(|record| self.decode(record)).collect()
    }

    /// The first step, which changes nothing else. An earlier record stands, since it has the true reclaim policy.
    pub async fn record(&self, mut volume: PersistentVolume, handle: &str) -> Result<Parked> {
        if let Some(earlier) = self.get(handle).await? {
            return Ok(earlier);
        }
        (volume.metadata.managed_fields, volume.status) = (None, None);
        self.records.add(self.record_name(handle), [(ENTRY.into(), json!(volume).to_string())].into()).await?;
        Ok(Parked { volume, handle: handle.into() })
    }

    pub async fn park(&self, parked: &Parked) -> Result<()> {
        match self.present(parked).await? {
            Some((volume, handle)) if handle == parked.handle => self.remove(&volume).await,
            _ => Ok(()),
        }
    }

    /// With no `destination`, the PersistentVolume comes back as it was, unless it has been replaced already.
    pub async fn put_back(&self, parked: &Parked, destination: Option<&Destination>) -> Result<()> {
        let is_right = |handle: &str| destination.is_none_or(|it| it.volume.volume_id == handle);
        let volume = match self.present(parked).await? {
            Some((volume, handle)) if is_right(&handle) && !is_deleted(&volume) => volume,
            present => {
                if let Some((volume, _)) = present {
                    self.remove(&volume).await?;
                }
                self.volumes.create(&PostParams::default(), &successor(parked, destination)?).await?
            }
        };
        self.welcome(&volume, destination.and_then(|it| it.node.as_deref())).await?;
        let policy = parked.volume.spec.as_ref().and_then(|spec| spec.persistent_volume_reclaim_policy.as_deref());
        self.set_policy(&volume, policy.unwrap_or(RETAIN)).await?;
        self.records.remove(&self.record_name(&parked.handle)).await
    }

    /// The object that now has the name, with its handle.
    async fn present(&self, parked: &Parked) -> Result<Option<(PersistentVolume, String)>> {
        let name = parked.volume.name_any();
        let Some(volume) = self.volumes.get_opt(&name).await? else { return Ok(None) };
        let handle = own_source(&self.driver, &volume).map(|source| source.volume_handle.clone());
        match handle.filter(|handle| Key::in_id(handle) == Key::in_id(&parked.handle)) {
            Some(handle) => Ok(Some((volume, handle))),
            None => Err(Error::unusable(format!(
                "PersistentVolume {name} was made for another volume while {} was moving; set it to Retain and delete it",
                parked.handle
            ))),
        }
    }

    async fn remove(&self, volume: &PersistentVolume) -> Result<()> {
        if let Some((api, claim)) = self.claim(volume).await?
            && annotation(&claim, MOVING).is_none()
        {
            let claim = annotate(&api, &claim, MOVING, Some(EXPLANATION)).await?;
            self.events.normal(&kube::Resource::object_ref(&claim, &()), "VolumeMoving", EXPLANATION).await;
        }
        // Another controller may be putting the policy back.
        let resource_version = self.set_policy(volume, RETAIN).await?.resource_version();
        let (name, preconditions) = (volume.name_any(), Some(Preconditions { uid: volume.uid(), resource_version }));
        self.volumes.delete_opt(&name, &DeleteParams { preconditions, ..Default::default() }).await?;
        // Kubernetes adds its finalizer again to an object that is not being deleted, so they go last.
        match merge(&self.volumes, &name, json!({ "metadata": { "uid": volume.uid(), "finalizers": null } })).await {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }

    async fn set_policy(&self, volume: &PersistentVolume, policy: &str) -> Result<PersistentVolume> {
        let change =
            json!({ "metadata": { "uid": volume.uid() }, "spec": { "persistentVolumeReclaimPolicy": policy } });
        merge(&self.volumes, &volume.name_any(), change).await
    }

    /// Kubernetes looks at a Lost claim only when it changes, or at its next resync. So the claim is changed once
    /// Kubernetes has seen the PersistentVolume.
    async fn welcome(&self, volume: &PersistentVolume, node: Option<&str>) -> Result<()> {
        let Some((api, claim)) = self.claim(volume).await? else { return Ok(()) };
        let deadline = Instant::now() + BINDING_TIME;
        let is_unseen = |it: PersistentVolume| it.status.and_then(|it| it.phase).is_none_or(|it| it == "Pending");
        while Instant::now() < deadline && is_unseen(self.volumes.get(&volume.name_any()).await?) {
            sleep(BETWEEN_LOOKS).await;
        }
        let mut annotations = json!({ MOVING: null });
        if let Some(node) = node.filter(|_| annotation(&claim, SELECTED_NODE).is_some()) {
            annotations[SELECTED_NODE] = json!(node);
        }
        let change = json!({ "metadata": { "uid": claim.uid(), "annotations": annotations } });
        merge(&api, &claim.name_any(), change).await.map(drop)
    }

    /// The claim that is bound to it. One that only has the same name is not.
    pub async fn claim(
        &self,
        volume: &PersistentVolume,
    ) -> Result<Option<(Api<PersistentVolumeClaim>, PersistentVolumeClaim)>> {
        let Some(key) = claim_of(volume) else { return Ok(None) };
        let uid = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref()?.uid.clone());
        let api = Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), &key.namespace);
        Ok(api.get_opt(&key.name).await?.filter(|claim| claim.uid() == uid).map(|claim| (api, claim)))
    }

    fn record_name(&self, id: &str) -> String {
        let key = Key::in_id(id).map_or(id.into(), |key| key.to_string());
        format!("stowage-move-{}", short_hash(&json!([self.driver, key])))
    }

    fn decode(&self, record: &ConfigMap) -> Result<Parked> {
        let volume = serde_json::from_str::<PersistentVolume>(&entry(record, ENTRY).unwrap_or_default()).ok();
        let parked = |volume| Some(Parked { handle: own_source(&self.driver, &volume)?.volume_handle.clone(), volume });
        volume.and_then(parked).ok_or_else(|| {
            let name = record.name_any();
            Error::unusable(format!(
                "the controller's ConfigMap {name} cannot be read; delete it, and run `stowage adopt`"
            ))
        })
    }
}

/// It is `Retain`, so that no reclaiming begins before the record is done with.
fn successor(parked: &Parked, destination: Option<&Destination>) -> Result<PersistentVolume> {
    let ObjectMeta { name, labels, annotations, finalizers, owner_references, .. } = parked.volume.metadata.clone();
    let metadata = ObjectMeta { name, labels, annotations, finalizers, owner_references, ..Default::default() };
    let mut spec = parked.volume.spec.clone().unwrap_or_default();
    spec.persistent_volume_reclaim_policy = Some(RETAIN.into());
    let mut made = destination.map(|it| it.volume.clone());
    if let Some(made) = &mut made {
        // What was written by hand stays, and the size only follows a volume that has grown.
        made.volume_context.extend(spec.csi.iter().flat_map(|csi| csi.volume_attributes.clone()).flatten());
        made.capacity_bytes = made.capacity_bytes.max(quantity::storage(spec.capacity.as_ref())?.unwrap_or_default());
    }
    let volume = PersistentVolume { metadata, spec: Some(spec), status: None };
    Ok(made.into_iter().fold(volume, manifest::describe))
}
