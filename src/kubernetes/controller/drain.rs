//! Moves the volumes of a class with `moveOnDrain` off a cordoned node, once no pod runs on them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, ObjectReference, Pod};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::Config;
use kube::{Api, ResourceExt};
use tokio::time::{Instant, sleep};

use super::metadata::is_deleted;
use super::summary::Claim;
use super::{Cache, Context, Result, pods};
use crate::admin::protocol::{BeginMoves, Moves};
use crate::pool::Key;
use crate::volume::{MOVE_ON_DRAIN, MoveStatus, NodeId, NodeLabel, Order, Parameters, Phase, VolumeId};

const INTERVAL: Duration = Duration::from_secs(3);
/// A pod that is being replaced is missing for a moment, and only it shows which volumes go together, and where to.
const WITHOUT_POD: Duration = Duration::from_secs(15);
const AFTER_OBSTACLE: Duration = Duration::from_secs(30);
const AFTER_UNDOING: Duration = Duration::from_secs(600);

struct Candidate {
    id: VolumeId,
    node: NodeLabel,
    claim: Arc<Claim>,
}

struct Drainer<'a> {
    context: &'a Context,
    cordoned: &'a Cache<PartialObjectMeta<Node>>,
    unused_since: BTreeMap<VolumeId, Instant>,
    asked_at: BTreeMap<VolumeId, Instant>,
}

pub async fn run(context: &Context) {
    let cordoned =
        &Cache::selecting(Api::all(context.client.clone()), Config::default().fields("spec.unschedulable=true"));
    let mut job = Drainer { context, cordoned, unused_since: BTreeMap::new(), asked_at: BTreeMap::new() };
    let work = async {
        loop {
            sleep(INTERVAL).await;
            if let Err(error) = job.look().await {
                tracing::warn!(%error, "cannot move the volumes of a drained node; retrying");
                sleep(AFTER_OBSTACLE).await;
            }
        }
    };
    tokio::join!(cordoned.watch(), work);
}

impl Drainer<'_> {
    async fn look(&mut self) -> Result<()> {
        let due = self.due().await?;
        if due.is_empty() {
            return Ok(());
        }
        let moves = self.context.driver.ask(Moves).await?.items;
        for candidate in due {
            self.asked_at.insert(candidate.id.clone(), Instant::now());
            if let Err(problem) = self.begin(&candidate, &moves).await {
                let message = format!("The volume stays on the drained node {} for now: {problem}", candidate.node);
                self.context.events.warning(&reference(&candidate.claim), "VolumeNotMoved", &message).await;
            }
        }
        Ok(())
    }

    async fn due(&mut self) -> Result<Vec<Candidate>> {
        let (mut due, mut unused_since) = (Vec::new(), BTreeMap::new());
        self.asked_at.retain(|_, at| at.elapsed() < AFTER_OBSTACLE);
        for (namespace, candidates) in self.candidates() {
            let pods = pods::living(&self.context.client, &namespace).await?;
            for candidate in candidates {
                let users: Vec<_> =
                    pods.iter().filter(|pod| pods::claims(pod).contains(&candidate.claim.key.name)).collect();
                let runs = |pod: &&Pod| pods::node(pod).is_some() && !is_deleted(*pod);
                if users.iter().any(runs) {
                    continue;
                }
                let since = self.unused_since.get(&candidate.id).copied().unwrap_or_else(Instant::now);
                unused_since.insert(candidate.id.clone(), since);
                let has_waiting_pod = users.iter().any(|pod| !is_deleted(*pod));
                if (has_waiting_pod || since.elapsed() > WITHOUT_POD) && !self.asked_at.contains_key(&candidate.id) {
                    due.push(candidate);
                }
            }
        }
        self.unused_since = unused_since;
        Ok(due)
    }

    /// The volumes on cordoned nodes whose class asks for it, by their claims' namespace.
    fn candidates(&self) -> BTreeMap<String, Vec<Candidate>> {
        let Context { classes, volumes, claims, settings, .. } = self.context;
        let label = |name: String| Some(self.context.node_id(&name)?.parse::<NodeId>().ok()?.label());
        let nodes: BTreeSet<_> = self.cordoned.all().iter().filter_map(|node| label(node.name_any())).collect();
        let classes = classes.matching(|class| class.provisioner == settings.driver && moves_on_drain(class));
        let mut found = BTreeMap::<_, Vec<_>>::new();
        if nodes.is_empty() || classes.is_empty() {
            return found;
        }
        let candidate = |claim: Arc<Claim>| {
            let volume = volumes.named(claim.volume.as_ref()?)?;
            classes.iter().find(|class| class.metadata.name.as_deref() == volume.class.as_deref())?;
            let handle = volume.handle.clone()?;
            let node = Key::node_in(&handle).filter(|node| nodes.contains(node))?;
            Some(Candidate { id: VolumeId::made(handle), node, claim })
        };
        for it in claims.matching(|claim| claim.is_bound && !claim.is_deleted).into_iter().filter_map(candidate) {
            found.entry(it.claim.key.namespace.clone()).or_default().push(it);
        }
        found
    }

    /// The error says why the volume stays.
    async fn begin(&self, candidate: &Candidate, moves: &[MoveStatus]) -> std::result::Result<(), String> {
        match moves.iter().map(|status| &status.it).find(|it| it.volumes().contains(&candidate.id)) {
            Some(it) if it.phase != Phase::Undone => return Ok(()),
            Some(it) if it.since.elapsed().unwrap_or_default() < AFTER_UNDOING => {
                let (reason, minutes) = (it.reason.as_deref().unwrap_or_default(), AFTER_UNDOING.as_secs() / 60);
                return Err(format!("its move was undone ({reason}), and is tried again after {minutes} minutes"));
            }
            _ => {}
        }
        let order = Order {
            from: candidate.node.clone(),
            volumes: Some(vec![candidate.id.clone()]),
            to: None,
            pool: None,
            rate: None,
        };
        let plan = self.context.driver.ask(BeginMoves(order)).await.map_err(|error| error.to_string())?;
        let it = plan.moves.first().ok_or_else(|| plan.obstacles.join("; "))?;
        let message = format!("Node {} is drained, so the volume moves to node {}", it.from, it.to);
        self.context.events.normal(&reference(&candidate.claim), "MovingOnDrain", &message).await;
        Ok(())
    }
}

fn moves_on_drain(class: &StorageClass) -> bool {
    let mut parameters = Parameters::from(class.parameters.clone().unwrap_or_default());
    matches!(parameters.take_switch(MOVE_ON_DRAIN), Ok(Some(true)))
}

fn reference(claim: &Claim) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("PersistentVolumeClaim".into()),
        namespace: Some(claim.key.namespace.clone()),
        name: Some(claim.key.name.clone()),
        uid: Some(claim.uid.clone()),
        ..Default::default()
    }
}
