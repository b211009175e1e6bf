//! Holds back a claim whose data is in a volume that the cluster has lost, or is still being imported.
//!
//! Such a claim would otherwise get an empty volume with no word.

use std::time::Duration;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;
use serde_json::json;
use tokio::sync::Mutex;
use tokio::time::Instant;
use tonic::Code;

use super::order::Orders;
use crate::admin::{VolumeInfo, protocol};
use crate::kubernetes::controller::{
    Ability, Context, Error, Key, Result,
    capability::widest_first,
    holds::Holds,
    manifest::GUESSED,
    metadata::{annotation, merge},
    parking::Parking,
    status,
    summary::claim::volume_name,
    summary::volume::claim_of,
};
use crate::pool;
use crate::volume::{VolumeId, parse_switch};

/// On a claim, it asks for a new volume whatever the pools hold.
const NEW_VOLUME: &str = "stowage.csi/new-volume";
/// A list reads every volume's record, so a burst of claims shares one.
const LIST_LIFE: Duration = Duration::from_secs(10);

#[derive(Clone)]
struct Made {
    claim: String,
    id: VolumeId,
    name: String,
}

struct List {
    at: Instant,
    /// Of the nodes that run the driver. One that joins brings its volumes.
    revision: u64,
    volumes: Vec<Made>,
}

pub struct EarlierVolumes<'a> {
    context: &'a Context,
    parking: Parking,
    holds: Holds,
    list: Mutex<Option<List>>,
}

impl<'a> EarlierVolumes<'a> {
    pub fn new(context: &'a Context) -> Self {
        let Context { client, settings, .. } = context;
        Self {
            context,
            parking: Parking::new(client, settings),
            holds: Holds::new(client, settings),
            list: Mutex::new(None),
        }
    }

    /// Fails if the claim must wait. A node that is down does not make it wait.
    pub async fn check(&self, claim: &PersistentVolumeClaim, orders: &Orders) -> Result<()> {
        if self.context.driver.can(Ability::PublishUnpublishVolume) {
            return Ok(());
        }
        let (key, own) = (Key::of(claim), volume_name(&claim.uid().unwrap_or_default()));
        if annotation(claim, NEW_VOLUME).and_then(parse_switch) == Some(true) {
            return self.holds.remove(&key).await;
        }
        let otherwise = format!(
            "to start with a new volume instead, run `kubectl -n {} annotate pvc {} {NEW_VOLUME}=true`",
            key.namespace, key.name
        );
        for Made { id, name, .. } in self.made_for(&key).await?.into_iter().filter(|made| made.name != own) {
            // An order ends only after its PersistentVolume is made, so it is looked for first.
            if orders.has(&name).await? {
                continue;
            }
            match self.object_of(&id).await? {
                Some(volume) if is_reserved_for(&volume, claim) => {
                    self.fit(&volume, claim).await?;
                    return Err(Error::unusable(format!(
                        "PersistentVolume {} holds this claim's data, and is bound as soon as it fits: the claim must \
                         ask for its volumeMode and for no more than its size; {otherwise}",
                        volume.name_any()
                    )));
                }
                None if self.exists(&id).await? => {
                    return Err(Error::unusable(format!(
                        "volume {id} holds the data of an earlier claim of this name, and has no PersistentVolume; to \
                         use it, run `stowage adopt` in the controller's pod; {otherwise}"
                    )));
                }
                _ => {}
            }
        }
        if self.holds.has(&key).await? {
            return Err(Error::unusable(format!(
                "a stowage command with `--claim {key}` is making this claim's volume; if it has failed, do as it said, \
                 or run it again; {otherwise}"
            )));
        }
        Ok(())
    }

    async fn made_for(&self, claim: &Key) -> Result<Vec<Made>> {
        let (asked, mut list) = (Instant::now(), self.list.lock().await);
        let revision = self.context.csi_nodes.revision();
        if list.as_ref().is_none_or(|list| list.at + LIST_LIFE < asked || list.revision != revision) {
            let found = self.context.driver.ask(protocol::Volumes { measure: false }).await?;
            let made = |it: VolumeInfo| Some(Made { claim: it.claim?, id: it.id, name: it.name? });
            // A list with a gap serves only the claims that were waiting for it.
            let at = Instant::now().checked_sub(if found.gaps.is_empty() { Duration::ZERO } else { LIST_LIFE });
            let volumes = found.items.into_iter().filter_map(made).collect();
            *list = Some(List { at: at.unwrap_or(asked), revision, volumes });
        }
        let claim = claim.to_string();
        Ok(list.iter().flat_map(|list| &list.volumes).filter(|made| made.claim == claim).cloned().collect())
    }

    /// A volume that is moving has its PersistentVolume under another id, or has it parked.
    async fn object_of(&self, id: &VolumeId) -> Result<Option<PersistentVolume>> {
        let (volumes, key) = (&self.context.volumes, pool::Key::in_id(id.as_str()));
        let cached = volumes.matching(|it| it.handle.as_ref().is_some_and(|handle| pool::Key::in_id(handle) == key));
        if let Some(cached) = cached.first()
            && let Some(volume) = volumes.api.get_opt(&cached.name).await?
        {
            return Ok(Some(volume));
        }
        Ok(self.parking.get(id.as_str()).await?.map(|parked| parked.volume))
    }

    /// The list may be older than the volume's deletion.
    async fn exists(&self, id: &VolumeId) -> Result<bool> {
        let request = crate::csi::proto::ControllerGetVolumeRequest { volume_id: id.to_string() };
        match self.context.driver.controller().controller_get_volume(request).await.map_err(Error::from) {
            Err(error) if status::refusal(&error) == Some(Code::NotFound) => Ok(false),
            answer => answer.map(|_| true),
        }
    }

    /// Kubernetes binds a claim only to a PersistentVolume that has its access modes.
    async fn fit(&self, volume: &PersistentVolume, claim: &PersistentVolumeClaim) -> Result<()> {
        if annotation(volume, GUESSED).is_some() {
            let metadata = json!({ "resourceVersion": volume.resource_version(), "annotations": { GUESSED: null } });
            let modes = widest_first(claim.spec.as_ref().and_then(|spec| spec.access_modes.clone()));
            let spec = json!({ "accessModes": modes });
            merge(&self.context.volumes.api, &volume.name_any(), json!({ "metadata": metadata, "spec": spec })).await?;
        }
        Ok(())
    }
}

/// One that was released from an earlier claim of the name has that claim's uid.
fn is_reserved_for(volume: &PersistentVolume, claim: &PersistentVolumeClaim) -> bool {
    let uid = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref()?.uid.clone());
    claim_of(volume) == Some(Key::of(claim)) && (uid.is_none() || uid == claim.uid())
}
