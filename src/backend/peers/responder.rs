//! Answers a peer's request, or this process's own, from this node's pool.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::Serialize;

use super::{Request, Standing};
use crate::backend::pool::{Key, Pool};
use crate::volume::{Error, NodeLabel, Result, Volumes};

/// How long a placement is remembered. It only has to bring concurrent calls together: after that the catalogs tell.
const MEMORY: Duration = Duration::from_secs(60);
const MAX_PLACEMENTS: usize = 4096;

pub struct Responder {
    pub node: NodeLabel,
    pub pool: Pool,
    volumes: Arc<dyn Volumes>,
    placements: Mutex<HashMap<String, (NodeLabel, Instant)>>,
}

impl Responder {
    /// `volumes` are those of `pool`, as its backend presents them.
    pub fn new(node: NodeLabel, pool: Pool, volumes: Arc<dyn Volumes>) -> Self {
        Self { node, pool, volumes, placements: Mutex::default() }
    }

    /// The answer, as JSON.
    pub async fn answer(&self, request: Request) -> Result<Box<serde_json::value::RawValue>> {
        let volumes = &self.volumes;
        match request {
            Request::Hello => json(()),
            Request::Survey { key } => {
                // In this order, an entry that is finished meanwhile shows in one answer or the other.
                let overview = Some(self.pool.overview(parse(&key)?).await?);
                let (has_it, free) = self.pool.survey(parse(&key)?).await?;
                json(Standing { has_it, free, overview })
            }
            Request::Propose { key, node, replacing } => json(self.propose(key, node, replacing)),
            Request::Withdraw { key, node } => {
                self.placements().retain(|recorded, (place, _)| (recorded, &*place) != (&key, &node));
                json(self.pool.withdraw(node, parse(&key)?).await?)
            }
            Request::ReleaseNode(node, absence) => json(volumes.release_node(node, absence).await?),
            Request::Announce { pool, key } => json(self.pool.announce(pool, key).await?),
            Request::Holdings => json(self.pool.holdings().await?),
            Request::SetCatalog(catalog) => json(self.pool.set_catalog(catalog).await?),
            Request::DropCatalog { pool, only_if_empty } => json(self.pool.drop_catalog(pool, only_if_empty).await?),
            Request::ReplacePools(pools) => json(self.pool.replace_pools(pools).await?),
            Request::Forget { node, undo, number } => json(self.pool.rule(node, !undo, number).await?),
            Request::Create(spec) => json(volumes.create(spec).await?),
            Request::Delete(id) => json(volumes.delete(id).await?),
            Request::Get(id) => json(volumes.get(id).await?),
            Request::List(page) => json(volumes.list(page).await?),
            Request::Used(id) => json(volumes.used(id).await?),
            Request::Objection(id, usage) => json(volumes.objection(id, usage).await?),
            Request::Capacity(usage, at) => json(volumes.capacity(usage, at).await?),
            Request::Expand(id, size) => json(volumes.expand(id, size).await?),
            Request::CreateSnapshot(spec) => json(volumes.create_snapshot(spec).await?),
            Request::DeleteSnapshot(id) => json(volumes.delete_snapshot(id).await?),
            Request::GetSnapshot(id) => json(volumes.get_snapshot(id).await?),
            Request::ListSnapshots(of, page) => json(volumes.list_snapshots(of, page).await?),
        }
    }

    fn propose(&self, key: String, node: NodeLabel, replacing: Option<NodeLabel>) -> NodeLabel {
        let mut placements = self.placements();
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

    fn placements(&self) -> MutexGuard<'_, HashMap<String, (NodeLabel, Instant)>> {
        self.placements.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn parse(key: &str) -> Result<Key> {
    Key::parse_any(key).ok_or(Error::Missing("valid key"))
}

fn json(value: impl Serialize) -> Result<Box<serde_json::value::RawValue>> {
    Ok(serde_json::value::to_raw_value(&value)?)
}
