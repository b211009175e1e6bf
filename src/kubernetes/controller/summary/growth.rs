//! How far an expansion has come, and what is next.
//!
//! The claim's status holds all progress. `allocatedResources` is the size being worked towards, and
//! `allocatedResourceStatuses` says whether the controller or the kubelet acts next.

use std::time::Duration;

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, PersistentVolumeClaimCondition};

use crate::kubernetes::controller::quantity::{self, STORAGE};
use crate::kubernetes::controller::{Error, Result, status};

pub const CONTROLLER_IN_PROGRESS: &str = "ControllerResizeInProgress";
pub const CONTROLLER_INFEASIBLE: &str = "ControllerResizeInfeasible";
pub const NODE_PENDING: &str = "NodeResizePending";
const NODE_IN_PROGRESS: &str = "NodeResizeInProgress";
const NODE_INFEASIBLE: &str = "NodeResizeInfeasible";

pub const RESIZING: &str = "Resizing";
pub const WAITING_FOR_NODE: &str = "FileSystemResizePending";
pub const CONTROLLER_ERROR: &str = "ControllerResizeError";
const NODE_ERROR: &str = "NodeResizeError";
pub const OWN_CONDITIONS: [&str; 4] = [RESIZING, WAITING_FOR_NODE, CONTROLLER_ERROR, NODE_ERROR];

/// A kubelet that has given up retries only after the controller hands the expansion back.
const PAUSE_AFTER_NODE_GAVE_UP: Duration = Duration::from_secs(300);

/// The fields of a growing claim whose change triggers the expand job.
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

pub fn volume_to_grow(claim: &PersistentVolumeClaim) -> Option<&str> {
    let wants_more = quantity::requested(claim).ok()? > capacity(claim)?;
    claim.spec.as_ref()?.volume_name.as_deref().filter(|_| wants_more)
}

/// `None` until the claim is bound.
fn capacity(claim: &PersistentVolumeClaim) -> Option<i64> {
    let status = claim.status.as_ref().filter(|status| status.phase.as_deref() == Some("Bound"))?;
    quantity::storage(status.capacity.as_ref()).ok()?
}

pub fn allocated(claim: &PersistentVolumeClaim) -> Option<i64> {
    quantity::storage(claim.status.as_ref()?.allocated_resources.as_ref()).ok()?
}

pub fn stage(claim: &PersistentVolumeClaim) -> Option<&str> {
    claim.status.as_ref()?.allocated_resource_statuses.as_ref()?.get(STORAGE).map(String::as_str)
}

pub fn conditions(claim: &PersistentVolumeClaim) -> impl Iterator<Item = &PersistentVolumeClaimCondition> {
    claim.status.iter().flat_map(|status| &status.conditions).flatten()
}

pub fn condition<'a>(claim: &'a PersistentVolumeClaim, kind: &str) -> Option<&'a PersistentVolumeClaimCondition> {
    conditions(claim).find(|condition| condition.type_ == kind)
}

/// The size to ask the driver for, or `None` while the kubelet is to act.
///
/// A step that may have taken effect is finished at its own size first, so that quota is charged for what the volume
/// really has. After a refusal the request counts again, which lets the owner take back a size that is too large.
pub fn next_size(claim: &PersistentVolumeClaim, volume_size: i64) -> Result<Option<i64>> {
    let requested = quantity::requested(claim)?;
    let begun = allocated(claim).unwrap_or(requested);
    Ok(match stage(claim) {
        Some(NODE_PENDING | NODE_IN_PROGRESS) => Some(begun).filter(|begun| volume_size < *begun),
        Some(NODE_INFEASIBLE) => {
            let since = condition(claim, NODE_ERROR).and_then(|error| error.last_transition_time.as_ref());
            let waited = since.map(|since| status::now().0.duration_since(since.0).unsigned_abs());
            if waited.is_some_and(|waited| waited < PAUSE_AFTER_NODE_GAVE_UP) {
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

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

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
