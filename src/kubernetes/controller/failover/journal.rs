//! Records each decision as an Event, once, however often it is reached.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ObjectReference;

use crate::kubernetes::controller::events::Events;
use crate::volume::Mutex;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decision {
    NotNeeded,
    Waiting,
    NoQuorum,
    Unprovable,
    MostNodesLost,
    Failed,
    SparedPod,
    Tainted,
    CutOff,
    DeletedPod,
    EvictedPod,
    NotEvicted,
    Undone,
    StillLost,
    NodeBack,
}

/// The last decision about each subject, such as a volume or a pod. The wording may differ from one check to the next,
/// so it does not count.
#[derive(Default)]
pub struct Journal(Mutex<BTreeMap<String, Decision>>);

impl Journal {
    pub async fn record(&self, events: &Events, on: &[&ObjectReference], subject: &str, decision: Decision, why: &str) {
        let last = self.0.lock().insert(subject.into(), decision);
        if last == Some(decision) {
            return;
        }
        let reason = format!("Failover{decision:?}");
        tracing::info!(reason, node = on.first().and_then(|node| node.name.as_deref()), "{why}");
        for object in on {
            match decision {
                Decision::NotNeeded | Decision::Waiting | Decision::Undone | Decision::NodeBack => {
                    events.normal(object, &reason, why).await
                }
                _ => events.warning(object, &reason, why).await,
            }
        }
    }
}
