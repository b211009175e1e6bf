//! Which nodes need a check, from what the storage and Kubernetes say of them.

use std::collections::{BTreeMap, BTreeSet};
use std::future::ready;
use std::sync::MutexGuard;
use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, ResourceExt};
use tokio::time::{Instant, timeout};

use super::attachment::{Attachment, AttachmentIndex};
use super::heartbeat::{self, HeartbeatState, Heartbeats};
use super::node::Node;
use crate::kubernetes::controller::{Cache, Context};
use crate::volume::{Fence, Mutex, NodeId};

/// The storage's own controller may have died with the node, and Kubernetes' signs must still be read.
const SUSPECTS_TIME: Duration = Duration::from_secs(3);

/// By the node's name. A node that needs no check is not in it.
pub type Survey = BTreeMap<String, Suspicion>;

/// Whenever this changes, the node is checked at once.
#[derive(Clone, Default, PartialEq)]
pub struct Suspicion {
    /// Why the node looks lost.
    pub signs: Vec<&'static str>,
    pub attachments: Vec<Attachment>,
    /// Set when more than half of the driver's nodes look lost, since the fault is then more likely the observer's.
    pub outage: Option<Outage>,
    pub storage_answers: bool,
    pub kubelet_answers: bool,
    pub is_tainted: bool,
    /// The node has our taint, and is in good order again.
    pub is_back: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Outage {
    pub lost: usize,
    pub of: usize,
}

pub struct Surveyor<'a> {
    context: &'a Context,
    fence: &'a dyn Fence,
    nodes: Cache<Node>,
    leases: Cache<Lease>,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    heartbeats: Heartbeats,
    index: AttachmentIndex,
    /// The storage's last answer.
    suspects: BTreeSet<NodeId>,
    storage_is_silent: bool,
}

impl<'a> Surveyor<'a> {
    pub fn new(context: &'a Context, fence: &'a dyn Fence, heartbeats: Heartbeats) -> Self {
        let nodes = Cache::new(Api::all(context.client.clone()));
        let memory = Mutex::new(Memory { heartbeats, ..Memory::default() });
        Self { context, fence, nodes, leases: heartbeat::leases(context.client.clone()), memory }
    }

    /// Keeps the caches current, and never returns.
    pub async fn watch(&self) {
        let heartbeats = self.leases.changes().for_each(|lease| {
            self.memory().heartbeats.observe(&lease, &self.leases);
            ready(())
        });
        tokio::join!(self.nodes.watch(), self.leases.watch(), heartbeats);
    }

    pub async fn ready(&self) {
        self.nodes.ready().await;
        self.leases.ready().await;
        self.memory().heartbeats.catch_up(&self.leases);
    }

    pub async fn survey(&self) -> Survey {
        self.ask_storage().await;
        let (memory, now) = (&mut *self.memory(), Instant::now());
        let attachments = memory.index.by_node(self.context);
        let names: BTreeSet<_> =
            self.nodes.all().iter().map(|node| node.name_any()).chain(attachments.keys().cloned()).collect();

        let (mut survey, mut stats) = (Survey::new(), Outage { lost: 0, of: 0 });
        for name in names {
            let (node, attachments) = (self.nodes.named(&name), attachments.get(&name).map_or(&[][..], Vec::as_slice));
            let id = self.context.node_id(&name).and_then(|id| id.parse::<NodeId>().ok());
            let state = memory.heartbeats.state(&name, now);
            let mut ids = id.iter().chain(attachments.iter().map(|attachment| &attachment.node));
            let signs = [
                (ids.any(|id| memory.suspects.contains(id)), "the storage has lost touch with it or fails its I/O"),
                (state == HeartbeatState::Stopped, "its kubelet has stopped renewing its Lease"),
                (node.as_ref().is_some_and(|node| !node.is_ready()), "it is not Ready"),
                (node.is_none(), "its Node has been deleted"),
            ];
            let signs: Vec<_> = signs.into_iter().filter_map(|(shows, sign)| shows.then_some(sign)).collect();

            if node.is_some() && (id.is_some() || !attachments.is_empty()) {
                stats.of += 1;
                stats.lost += usize::from(!signs.is_empty() || state == HeartbeatState::Late);
            }
            let storage_answers = !memory.storage_is_silent;
            let kubelet_answers = state == HeartbeatState::Steady && node.as_ref().is_some_and(|node| node.is_ready());
            let is_alive = memory.heartbeats.has_beaten_since_doubt(&name, !signs.is_empty());
            let is_half_done = attachments.iter().any(|attachment| attachment.is_marked);
            let is_tainted = node.is_some_and(|node| node.is_tainted_by(&self.context.settings.driver));
            let is_back = is_tainted && is_alive && storage_answers && !is_half_done;
            if is_back || is_half_done || !signs.is_empty() {
                let attachments = attachments.to_vec();
                let suspicion = Suspicion {
                    signs,
                    attachments,
                    outage: None,
                    storage_answers,
                    kubelet_answers,
                    is_tainted,
                    is_back,
                };
                survey.insert(name, suspicion);
            }
        }
        for suspicion in survey.values_mut() {
            suspicion.outage = (stats.lost * 2 > stats.of).then_some(stats);
        }
        survey
    }

    async fn ask_storage(&self) {
        let answer = match timeout(SUSPECTS_TIME, self.fence.suspects()).await {
            Ok(answer) => answer.map_err(|error| error.to_string()),
            Err(_) => Err("it did not answer in time".into()),
        };
        let mut memory = self.memory();
        let was_silent = std::mem::replace(&mut memory.storage_is_silent, answer.is_err());
        match answer {
            Ok(suspects) => memory.suspects = suspects,
            Err(_) if was_silent => {}
            Err(error) => tracing::warn!(error, "cannot ask the storage which nodes it has lost; retrying"),
        }
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock()
    }
}
