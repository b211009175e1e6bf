//! The resizer's job: grows the volume of a claim that asks for more, and hands the rest to the kubelet.

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::{CSIPersistentVolumeSource, PersistentVolume, PersistentVolumeClaim};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};
use tonic::Code;

use super::metadata::merge;
use super::quantity::{self, STORAGE, quantity};
use super::summary::growth::{
    CONTROLLER_ERROR, CONTROLLER_IN_PROGRESS, CONTROLLER_INFEASIBLE, NODE_PENDING, OWN_CONDITIONS, RESIZING,
    WAITING_FOR_NODE, allocated, condition, conditions, next_size, stage, volume_to_grow,
};
use super::{Context, Error, Key, Result, capability, queue, secrets, status};
use crate::csi::proto::{CapacityRange, ControllerExpandVolumeRequest, ControllerExpandVolumeResponse};

/// Tells the kubelets that share a volume that they have nothing to do.
const NODE_NOT_NEEDED: &str = "volume.kubernetes.io/node-expansion-not-required";

pub async fn run(context: &Context) {
    let changed = context.claims.changes_to(|claim| claim.growth.clone());
    let growing = changed.filter_map(|claim| std::future::ready(claim.growth.is_some().then(|| claim.key.clone())));
    queue::work("expand", growing, |key| reconcile(context, key)).await;
}

async fn reconcile(context: &Context, key: Key) -> Result<()> {
    let Some(cached) = context.claims.get(&key).filter(|claim| claim.growth.is_some()) else { return Ok(()) };
    let volume = cached.volume.as_ref().and_then(|name| context.volumes.named(name));
    if volume.is_some_and(|volume| volume.handle.is_none()) {
        return Ok(());
    }
    // The two caches lag by different amounts, and the next step depends on how the two objects compare.
    let Some(claim) = context.claim_api(&key.namespace).get_opt(&key.name).await? else { return Ok(()) };
    let Some(volume_name) = volume_to_grow(&claim) else { return Ok(()) };
    let volume = context.volumes.api.get(volume_name).await?;
    let (Some(spec), Some(source)) = (&volume.spec, context.own_source(&volume)) else { return Ok(()) };
    if spec.claim_ref.as_ref().is_none_or(|bound| bound.uid != claim.uid()) {
        return Ok(());
    }
    let volume_size = quantity::storage(spec.capacity.as_ref())?.unwrap_or_default();
    let Some(size) = next_size(&claim, volume_size)? else { return Ok(()) };

    let about = claim.object_ref(&());
    let outcome = Expansion { context, claim, volume: &volume, source }.grow_to(size).await;
    context.events.on_failure(&about, "VolumeResizeFailed", outcome).await
}

struct Expansion<'a> {
    context: &'a Context,
    claim: PersistentVolumeClaim,
    volume: &'a PersistentVolume,
    source: &'a CSIPersistentVolumeSource,
}

impl Expansion<'_> {
    async fn grow_to(mut self, size: i64) -> Result<()> {
        let (events, about) = (&self.context.events, self.claim.object_ref(&()));
        let is_repeat = allocated(&self.claim) == Some(size)
            && matches!(stage(&self.claim), Some(CONTROLLER_IN_PROGRESS | CONTROLLER_INFEASIBLE));
        if !is_repeat {
            let begun = json!({ "allocatedResources": { STORAGE: quantity(size) } });
            self.advance(Some(CONTROLLER_IN_PROGRESS), None, begun).await?;
            events.normal(&about, RESIZING, &format!("growing the volume to {}", quantity(size).0)).await;
        }

        let grown = match self.call_driver(size).await {
            Ok(grown) => grown,
            Err(error) => return self.note_failure(&error).await.and(Err(error)),
        };
        let capacity = json!({ "capacity": { STORAGE: quantity(grown.capacity_bytes) } });
        let change = json!({ "metadata": { "uid": self.volume.uid() }, "spec": capacity });
        merge(&self.context.volumes.api, &self.volume.name_any(), change).await?;

        if grown.node_expansion_required {
            let message = "the node finishes growing the volume, as soon as a pod uses it";
            self.advance(Some(NODE_PENDING), Some((WAITING_FOR_NODE, message)), json!({})).await?;
            events.normal(&about, "FileSystemResizeRequired", message).await;
        } else {
            self.advance(None, None, capacity).await?;
            let message = format!("the volume now has {}", quantity(grown.capacity_bytes).0);
            events.normal(&about, "VolumeResizeSuccessful", &message).await;
        }
        Ok(())
    }

    async fn call_driver(&self, size: i64) -> Result<ControllerExpandVolumeResponse> {
        let Context { client, driver, .. } = self.context;
        let request = ControllerExpandVolumeRequest {
            volume_id: self.source.volume_handle.clone(),
            capacity_range: Some(CapacityRange { required_bytes: size, limit_bytes: 0 }),
            secrets: secrets::load(client, self.source.controller_expand_secret_ref.as_ref()).await?,
            volume_capability: self.volume.spec.as_ref().map(|spec| capability::combined(driver, spec)).transpose()?,
        };
        let grown = driver.controller().controller_expand_volume(request).await?.into_inner();
        if grown.capacity_bytes < size {
            return Err(Error::unusable(format!("the driver gave {} bytes of {size}", grown.capacity_bytes)));
        }
        Ok(grown)
    }

    async fn note_failure(&mut self, error: &Error) -> Result<()> {
        let stage = match status::refusal(error) {
            Some(Code::InvalidArgument | Code::OutOfRange | Code::NotFound) => CONTROLLER_INFEASIBLE,
            Some(_) => CONTROLLER_IN_PROGRESS,
            None => return Ok(()),
        };
        self.advance(Some(stage), Some((CONTROLLER_ERROR, &error.to_string())), json!({})).await
    }

    /// Moves the claim to `stage`, or to the end. `detail` is a condition and its message, and `status` has any
    /// other fields. Fails with a conflict if the claim has changed, since the list of conditions is replaced whole.
    async fn advance(&mut self, stage: Option<&str>, detail: Option<(&str, &str)>, mut status: Value) -> Result<()> {
        let claim = &self.claim;
        let own = stage.map(|_| (RESIZING, "")).into_iter().chain(detail).map(|(kind, message)| {
            let since = condition(claim, kind).and_then(|present| present.last_transition_time.clone());
            let since = since.unwrap_or_else(status::now);
            json!({ "type": kind, "status": "True", "message": message, "lastTransitionTime": since })
        });
        let others = conditions(claim).filter(|condition| !OWN_CONDITIONS.contains(&condition.type_.as_str()));
        status["conditions"] = others.map(|condition| json!(condition)).chain(own).collect();
        status["allocatedResourceStatuses"] = json!({ STORAGE: stage });
        let annotations = json!({ NODE_NOT_NEEDED: stage.is_none().then_some("true") });
        let metadata = json!({ "resourceVersion": claim.resource_version(), "annotations": annotations });
        let api = self.context.claim_api(&claim.namespace().unwrap_or_default());
        self.claim = status::patch(&api, claim, json!({ "metadata": metadata, "status": status })).await?;
        Ok(())
    }
}
