//! Answers a peer's request, or this process's own, from this node's pools.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::value::RawValue;

use super::Keyring;
use super::lead::Lead;
use super::protocol::*;
use super::stream::{Offers, Pickup};
use crate::host::Progress;
use crate::pool::{Key, KeyState, Pools, Wire};
use crate::volume::{ControllerBackend, Mutex, NodeLabel, Result};

/// How long a placement is remembered. It only has to make concurrent calls agree; later calls use the catalogs.
const MEMORY: Duration = Duration::from_secs(60);
const MAX_PLACEMENTS: usize = 4096;

pub struct Responder {
    pub pools: Pools,
    pub offers: Offers,
    keyring: Arc<Keyring>,
    lead: Lead,
    placements: Mutex<BTreeMap<Key, (NodeLabel, Instant)>>,
}

impl Responder {
    pub fn new(pools: Pools, keyring: Arc<Keyring>) -> Self {
        Self { pools, offers: Offers::default(), keyring, lead: Lead::default(), placements: Mutex::default() }
    }

    pub async fn answer(&self, message: Message) -> Result<Box<RawValue>> {
        let (pools, pool) = (&self.pools, &self.pools.home);
        Ok(match message {
            Message::Hello => reply::<Hello>(()),
            Message::Holdings => reply::<Holdings>(pool.holdings().await?),
            Message::Survey(Survey { key }) => {
                let KeyState { has_it, is_superseded, free, overview, standing } = pools.survey(key).await?;
                reply::<Survey>(PoolStatus {
                    has_it,
                    is_superseded,
                    free,
                    overview: Some(overview),
                    standing: Some(standing),
                })
            }
            Message::Propose(proposal) => reply::<Propose>(self.propose(proposal)),
            Message::Withdraw(Withdraw { key, node }) => {
                self.placements.lock().retain(|recorded, (place, _)| (recorded, &*place) != (&key, &node));
                reply::<Withdraw>(pool.withdraw(node, key).await?)
            }
            Message::Forget(it) => reply::<Forget>(pool.rule(it.node, !it.undo, it.number).await?),
            Message::ReleaseNode(it) => reply::<ReleaseNode>(pool.release_node(it.0, it.1).await?),
            Message::Announce(it) => reply::<Announce>(pool.announce(it.pool, it.key).await?),
            Message::SetCatalog(it) => reply::<SetCatalog>(pool.set_catalog(it.0).await?),
            Message::DropCatalog(it) => reply::<DropCatalog>(pool.drop_catalog(it.pool, it.only_if_empty).await?),
            Message::ReplacePools(it) => reply::<ReplacePools>(pool.replace_pools(it.0).await?),
            Message::Create(Create(spec)) => reply::<Create>(pools.create(spec).await?),
            Message::Delete(Delete(id)) => reply::<Delete>(pools.delete(id).await?),
            Message::Get(Get(id)) => reply::<Get>(pools.get(id).await?),
            Message::List(List(page)) => reply::<List>(pools.list(page).await?),
            Message::Used(Used(id)) => reply::<Used>(pools.used(id).await?),
            Message::Objection(Objection(id, wanted)) => reply::<Objection>(pools.validate(id, wanted).await?),
            Message::Capacity(Capacity(wanted, at)) => reply::<Capacity>(pools.capacity(wanted, at).await?),
            Message::Pools => reply::<super::protocol::Pools>(pools.pools().await?),
            Message::Expand(Expand(id, size)) => reply::<Expand>(pools.expand(id, size).await?),
            Message::Restore(Restore(id, snapshot)) => reply::<Restore>(pools.restore(id, snapshot).await?),
            Message::Jobs => reply::<Jobs>(pools.jobs().await),
            Message::CancelJob(CancelJob(kind, subject)) => {
                pools.cancel_job(kind, subject).await;
                reply::<CancelJob>(())
            }
            Message::CreateSnapshot(it) => reply::<CreateSnapshot>(pools.create_snapshot(it.0).await?),
            Message::DeleteSnapshot(it) => reply::<DeleteSnapshot>(pools.delete_snapshot(it.0).await?),
            Message::GetSnapshot(it) => reply::<GetSnapshot>(pools.get_snapshot(it.0).await?),
            Message::ListSnapshots(it) => reply::<ListSnapshots>(pools.list_snapshots(it.0, it.1).await?),
            Message::Offer(Offer(offered)) => reply::<Offer>(self.offers.add(offered)?),
            Message::CreateFrom(it) => {
                reply::<CreateFrom>(pools.pool_for(&it.0).await?.create_from_peer(it.0, self.connector(it.1)).await?)
            }
            Message::RecordClaim(it) => reply::<RecordClaim>(pools.record_claim(it.0, it.1).await?),
            Message::SetEvacuating(it) => reply::<SetEvacuating>(pool.set_evacuating(it.0).await?),
            Message::Weigh(Weigh(volumes)) => reply::<Weigh>(pools.weigh(volumes).await?),
            Message::BeginMove(BeginMove(it)) => reply::<BeginMove>(pools.begin_move(it).await?),
            Message::Outgoing => reply::<Outgoing>(self.lead.annotate(pools.outgoing_moves().await?)),
            Message::Incoming => reply::<Incoming>(pools.incoming_moves().await?),
            Message::TakeLead(it) => reply::<TakeLead>(match self.lead.take(it.controller, it.remarks) {
                true => Some(pools.outgoing_moves().await?.into_iter().map(|status| status.it).collect()),
                false => None,
            }),
            Message::GiveUpLead(GiveUpLead(controller)) => {
                self.lead.give_up(&controller);
                reply::<GiveUpLead>(())
            }
            Message::AdvanceMove(it) => {
                reply::<AdvanceMove>(pools.advance_move(it.id, it.from, it.to, it.reason).await?)
            }
            Message::ReceiveMove(it) => reply::<ReceiveMove>(pools.receive_move(it.0, self.connector(it.1)).await?),
            Message::MoveWithin(MoveWithin(it)) => reply::<MoveWithin>(pools.move_within(it).await?),
            Message::Arrive(Arrive(it)) => reply::<Arrive>(pools.arrive(it).await?),
            Message::Depart(it) => reply::<Depart>(pools.depart(it.id, it.to, it.arrived).await?),
            Message::DropIncoming(it) => reply::<DropIncoming>(pools.drop_incoming(it.it, it.is_over).await?),
            Message::Supersede(it) => reply::<Supersede>(pools.find(&it.id).await?.supersede(it.id, it.by).await?),
        }?)
    }

    fn connector(&self, pickup: Pickup) -> impl FnOnce(Arc<Progress>) -> Result<Wire> + use<> {
        let keyring = self.keyring.clone();
        move |progress| pickup.connect(&keyring, progress)
    }

    fn propose(&self, Propose { key, node, replacing }: Propose) -> NodeLabel {
        let mut placements = self.placements.lock();
        placements.retain(|_, (_, since)| since.elapsed() < MEMORY);
        if let Some((recorded, _)) = placements.get(&key).filter(|(recorded, _)| Some(recorded) != replacing.as_ref()) {
            return recorded.clone();
        }
        if placements.len() >= MAX_PLACEMENTS {
            let oldest = placements.values().map(|(_, since)| *since).min();
            placements.retain(|_, (_, since)| Some(*since) != oldest);
        }
        placements.insert(key, (node.clone(), Instant::now()));
        node
    }
}
