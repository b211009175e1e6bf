//! The resizer's job: grows the volume of a claim that asks for more, and hands the rest to the kubelet.
//!
//! The claim's status holds all progress. `allocatedResources` is the size being worked towards, and
//! `allocatedResourceStatuses` says whose turn it is.

use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimCondition,
};
use kube::api::{Patch, PatchParams};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};
use tonic::Code;

use super::cache::Key;
use super::context::Context;
use super::driver::Ability;
use super::error::{Error, Result};
use super::quantity::{self, STORAGE, quantity};
use super::{capability, queue, secrets, status};
use crate::csi::proto::{CapacityRange, ControllerExpandVolumeRequest, ControllerExpandVolumeResponse};

/// Tells the kubelets that share a volume that they have nothing to do.
const NODE_NOT_NEEDED: &str = "volume.kubernetes.io/node-expansion-not-required";

const CONTROLLER_IN_PROGRESS: &str = "ControllerResizeInProgress";
const CONTROLLER_INFEASIBLE: &str = "ControllerResizeInfeasible";
const NODE_PENDING: &str = "NodeResizePending";
const NODE_IN_PROGRESS: &str = "NodeResizeInProgress";
const NODE_INFEASIBLE: &str = "NodeResizeInfeasible";

const RESIZING: &str = "Resizing";
const WAITING_FOR_NODE: &str = "FileSystemResizePending";
const CONTROLLER_ERROR: &str = "ControllerResizeError";
const NODE_ERROR: &str = "NodeResizeError";
const OWN_CONDITIONS: [&str; 4] = [RESIZING, WAITING_FOR_NODE, CONTROLLER_ERROR, NODE_ERROR];

/// A kubelet that has given up tries again only when it is given the turn again.
const PAUSE_AFTER_NODE_GAVE_UP: Duration = Duration::from_secs(300);

/// What about a claim that asks for more makes it worth another look.
#[derive(Clone, PartialEq)]
pub struct Growth {
    requested: Option<i64>,
    capacity: Option<i64>,
    stage_on_node: Option<String>,
}

impl Growth {
    pub fn of(claim: &PersistentVolumeClaim) -> Option<Self> {
        volume_to_grow(claim)?;
        let stage_on_node = stage(claim).filter(|stage| stage.starts_with("Node")).map(Into::into);
        Some(Self { requested: quantity::requested(claim).ok(), capacity: capacity(claim), stage_on_node })
    }
}

pub async fn run(context: &Context) {
    if !context.driver.can(Ability::ExpandVolume) {
        return;
    }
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
    let volume = context.volume_api().get(volume_name).await?;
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

fn volume_to_grow(claim: &PersistentVolumeClaim) -> Option<&str> {
    let wants_more = quantity::requested(claim).ok()? > capacity(claim)?;
    claim.spec.as_ref()?.volume_name.as_deref().filter(|_| wants_more)
}

/// `None` until the claim is bound.
fn capacity(claim: &PersistentVolumeClaim) -> Option<i64> {
    let status = claim.status.as_ref().filter(|status| status.phase.as_deref() == Some("Bound"))?;
    quantity::storage(status.capacity.as_ref()).ok()?
}

fn allocated(claim: &PersistentVolumeClaim) -> Option<i64> {
    quantity::storage(claim.status.as_ref()?.allocated_resources.as_ref()).ok()?
}

fn stage(claim: &PersistentVolumeClaim) -> Option<&str> {
    claim.status.as_ref()?.allocated_resource_statuses.as_ref()?.get(STORAGE).map(String::as_str)
}

fn conditions(claim: &PersistentVolumeClaim) -> impl Iterator<Item = &PersistentVolumeClaimCondition> {
    claim.status.iter().flat_map(|status| &status.conditions).flatten()
}

fn condition<'a>(claim: &'a PersistentVolumeClaim, kind: &str) -> Option<&'a PersistentVolumeClaimCondition> {
    conditions(claim).find(|condition| condition.type_ == kind)
}

/// The size to ask the driver for, or `None` while it is the kubelet's turn.
///
/// A step that may have taken effect is finished at its own size first, so that quota is charged for what the volume
/// really has. After a refusal the request counts again, which lets the owner take back a size that is too large.
fn next_size(claim: &PersistentVolumeClaim, volume_size: i64) -> Result<Option<i64>> {
    let requested = quantity::requested(claim)?;
    let begun = allocated(claim).unwrap_or(requested);
    Ok(match stage(claim) {
        Some(NODE_PENDING | NODE_IN_PROGRESS) => Some(begun).filter(|begun| volume_size < *begun),
        Some(NODE_INFEASIBLE) => {
            let since = condition(claim, NODE_ERROR).and_then(|error| error.last_transition_time.as_ref());
            if since
                .is_some_and(|since| status::now().0.duration_since(since.0).unsigned_abs() < PAUSE_AFTER_NODE_GAVE_UP)
            {
                return Err(Error::unusable("the node could not grow the volume; see the claim's conditions"));
            }
            Some(begun)
        }
        Some(CONTROLLER_IN_PROGRESS) if condition(claim, CONTROLLER_ERROR).is_none() => Some(begun),
        // Before Kubernetes 1.32 the condition is all there is.
        None if condition(claim, WAITING_FOR_NODE).is_some() && volume_size >= requested => None,
        _ => Some(requested),
    })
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
        let change = Patch::Merge(json!({ "metadata": { "uid": self.volume.uid() }, "spec": capacity }));
        self.context.volume_api().patch(&self.volume.name_any(), &PatchParams::default(), &change).await?;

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

#[cfg(test)]
mod tests {
    use super::*;

    /// For a claim that asks for 30 bytes, after a step towards 20 was begun.
    fn next(stage: Option<&str>, condition: Value, volume_size: i64) -> Result<Option<i64>> {
        let claim = json!({
            "spec": { "resources": { "requests": { STORAGE: "30" } } },
            "status": {
                "allocatedResources": { STORAGE: "20" },
                "allocatedResourceStatuses": stage.map(|stage| json!({ STORAGE: stage })),
                "conditions": [condition],
            },
        });
        next_size(&serde_json::from_value(claim).unwrap(), volume_size)
    }

    fn has(kind: &str) -> Value {
        json!({ "type": kind, "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z" })
    }

    #[test]
    fn a_step_is_finished_before_the_next_unless_it_was_refused() {
        assert_eq!(next(Some(CONTROLLER_IN_PROGRESS), has(RESIZING), 10).unwrap(), Some(20));
        assert_eq!(next(Some(CONTROLLER_IN_PROGRESS), has(CONTROLLER_ERROR), 10).unwrap(), Some(30));
        assert_eq!(next(Some(CONTROLLER_INFEASIBLE), has(CONTROLLER_ERROR), 10).unwrap(), Some(30));
    }

    #[test]
    fn the_kubelet_keeps_its_turn_until_a_while_after_it_gave_up() {
        assert_eq!(next(Some(NODE_PENDING), has(WAITING_FOR_NODE), 20).unwrap(), None);
        assert_eq!(next(Some(NODE_IN_PROGRESS), has(WAITING_FOR_NODE), 20).unwrap(), None);
        assert_eq!(next(None, has(WAITING_FOR_NODE), 30).unwrap(), None);
        let just_now = json!({ "type": NODE_ERROR, "status": "True", "lastTransitionTime": status::now() });
        assert!(next(Some(NODE_INFEASIBLE), just_now, 20).is_err());
        assert_eq!(next(Some(NODE_INFEASIBLE), has(NODE_ERROR), 20).unwrap(), Some(20));
    }
}
