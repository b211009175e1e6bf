//! Answers a peer's request, or this process's own, from this node's pool.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::Serialize;

use super::{Request, Standing};
use crate::backend::pool::{Key, Pool};
use crate::volume::{Error, NodeLabel, Result, Volumes};

/// How long a placement is remembered. It only has to outlast the creation: after that a survey finds the volume.
const MEMORY: Duration = Duration::from_secs(600);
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
                let (has_it, free) = self.pool.survey(Key::parse_any(&key).ok_or(Error::Missing("valid key"))?).await?;
                json(Standing { has_it, free })
            }
            Request::Propose { key, node, replacing } => json(self.propose(key, node, replacing)),
            Request::Withdraw { key, node } => {
                self.placements().retain(|recorded, (place, _)| (recorded, &*place) != (&key, &node));
                json(())
            }
            Request::Forget { node, undo } => json(self.pool.set_forgotten(node, !undo).await?),
            Request::ReleaseNode(node) => json(volumes.release_node(node).await?),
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

fn json(value: impl Serialize) -> Result<Box<serde_json::value::RawValue>> {
    Ok(serde_json::value::to_raw_value(&value)?)
}
