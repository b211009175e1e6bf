//! Answers a peer's request, or this process's own, from this node's pool.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::value::RawValue;

use super::protocol::*;
use crate::pool::{Key, Pool};
use crate::volume::{ControllerBackend, Mutex, NodeLabel, Result};

/// How long a placement is remembered. It only has to make concurrent calls agree; later calls use the catalogs.
const MEMORY: Duration = Duration::from_secs(60);
const MAX_PLACEMENTS: usize = 4096;

pub struct Responder {
    pub pool: Pool,
    placements: Mutex<BTreeMap<Key, (NodeLabel, Instant)>>,
}

impl Responder {
    pub fn new(pool: Pool) -> Self {
        Self { pool, placements: Mutex::default() }
    }

    pub async fn answer(&self, message: Message) -> Result<Box<RawValue>> {
        let pool = &self.pool;
        Ok(match message {
            Message::Hello => reply::<Hello>(()),
            Message::Holdings => reply::<Holdings>(pool.holdings().await?),
            Message::Survey(Survey { key }) => {
                // In this order, an entry that is finished meanwhile shows in one answer or the other.
                let overview = Some(pool.overview(key.clone()).await?);
                let (has_it, free) = pool.survey(key).await?;
                reply::<Survey>(PoolStatus { has_it, free, overview })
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
        }?)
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
