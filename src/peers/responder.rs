//! Answers a peer's request, or this process's own, from this node's pool.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::value::RawValue;

use super::Keyring;
use super::lead::Lead;
use super::protocol::*;
use super::stream::{Offers, Pickup};
use crate::host::Progress;
use crate::pool::{Key, Pool, Wire};
use crate::volume::{ControllerBackend, Mutex, NodeLabel, Result};

/// How long a placement is remembered. It only has to make concurrent calls agree; later calls use the catalogs.
const MEMORY: Duration = Duration::from_secs(60);
const MAX_PLACEMENTS: usize = 4096;

pub struct Responder {
    pub pool: Pool,
    pub offers: Offers,
    keyring: Arc<Keyring>,
    lead: Lead,
    placements: Mutex<BTreeMap<Key, (NodeLabel, Instant)>>,
}

impl Responder {
    pub fn new(pool: Pool, keyring: Arc<Keyring>) -> Self {
        Self { pool, offers: Offers::default(), keyring, lead: Lead::default(), placements: Mutex::default() }
    }

    pub async fn answer(&self, message: Message) -> Result<Box<RawValue>> {
        let pool = &self.pool;
        Ok(match message {
            Message::Hello => reply::<Hello>(()),
            Message::Holdings => reply::<Holdings>(pool.holdings().await?),
            Message::Survey(Survey { key }) => {
                // In this order, an entry that is finished meanwhile shows in one answer or the other.
                let overview = Some(pool.overview(key.clone()).await?);
                let (has_it, free) = pool.survey(key.clone()).await?;
                let is_superseded = has_it && pool.is_superseded(key.clone()).await?;
                let standing = Some(pool.standing(key).await?);
                reply::<Survey>(PoolStatus { has_it, is_superseded, free, overview, standing })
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
            Message::Create(Create(spec)) => reply::<Create>(pool.create(spec).await?),
            Message::Delete(Delete(id)) => reply::<Delete>(pool.delete(id).await?),
            Message::Get(Get(id)) => reply::<Get>(pool.get(id).await?),
            Message::List(List(page)) => reply::<List>(pool.list(page).await?),
            Message::Used(Used(id)) => reply::<Used>(pool.used(id).await?),
            Message::Objection(Objection(id, wanted)) => reply::<Objection>(pool.validate(id, wanted).await?),
            Message::Capacity(Capacity(wanted, at)) => reply::<Capacity>(pool.capacity(wanted, at).await?),
            Message::Pools => reply::<Pools>(pool.pools().await?),
            Message::Expand(Expand(id, size)) => reply::<Expand>(pool.expand(id, size).await?),
            Message::Restore(Restore(id, snapshot)) => reply::<Restore>(pool.restore(id, snapshot).await?),
            Message::Jobs => reply::<Jobs>(pool.jobs().await),
            Message::CancelJob(CancelJob(kind, subject)) => {
                pool.cancel_job(kind, subject).await;
                reply::<CancelJob>(())
            }
            Message::CreateSnapshot(it) => reply::<CreateSnapshot>(pool.create_snapshot(it.0).await?),
            Message::DeleteSnapshot(it) => reply::<DeleteSnapshot>(pool.delete_snapshot(it.0).await?),
            Message::GetSnapshot(it) => reply::<GetSnapshot>(pool.get_snapshot(it.0).await?),
            Message::ListSnapshots(it) => reply::<ListSnapshots>(pool.list_snapshots(it.0, it.1).await?),
            Message::Offer(Offer(offered)) => reply::<Offer>(self.offers.add(offered)?),
            Message::CreateFrom(it) => reply::<CreateFrom>(pool.create_from_peer(it.0, self.connector(it.1)).await?),
            Message::RecordClaim(it) => reply::<RecordClaim>(pool.record_claim(it.0, it.1).await?),
            Message::SetEvacuating(it) => reply::<SetEvacuating>(pool.set_evacuating(it.0).await?),
            Message::Weigh(Weigh(volumes)) => reply::<Weigh>(pool.weigh(volumes).await?),
            Message::BeginMove(BeginMove(it)) => reply::<BeginMove>(pool.begin_move(it).await?),
            Message::Outgoing => reply::<Outgoing>(self.lead.annotate(pool.outgoing_moves().await?)),
            Message::Incoming => reply::<Incoming>(pool.incoming_moves().await?),
            Message::TakeLead(it) => reply::<TakeLead>(match self.lead.take(it.controller, it.remarks) {
                true => Some(pool.outgoing_moves().await?.into_iter().map(|status| status.it).collect()),
                false => None,
            }),
            Message::GiveUpLead(GiveUpLead(controller)) => {
                self.lead.give_up(&controller);
                reply::<GiveUpLead>(())
            }
            Message::AdvanceMove(it) => {
                reply::<AdvanceMove>(pool.advance_move(it.id, it.from, it.to, it.reason).await?)
            }
            Message::ReceiveMove(it) => reply::<ReceiveMove>(pool.receive_move(it.0, self.connector(it.1)).await?),
            Message::Arrive(Arrive(it)) => reply::<Arrive>(pool.arrive(it).await?),
            Message::Depart(it) => reply::<Depart>(pool.depart(it.id, it.to, it.arrived).await?),
            Message::DropIncoming(it) => reply::<DropIncoming>(pool.drop_incoming(it.it, it.is_over).await?),
            Message::Supersede(it) => reply::<Supersede>(pool.supersede(it.id, it.by).await?),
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
