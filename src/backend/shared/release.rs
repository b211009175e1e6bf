//! Freeing what a stopped node had mounted.

use super::presence::{Cards, Reply};
use super::scope::AllNodes;
use crate::host::files;
use crate::pool::Pool;
use crate::volume::{Absence, Error, NodeLabel, Result, VolumeId};

impl AllNodes {
    pub(super) fn release_stopped_node(
        &self,
        pool: &Pool,
        node: &NodeLabel,
        absence: Absence,
    ) -> Result<Vec<VolumeId>> {
        let (folder, records) = (pool.open_folder()?, &self.records);
        let cards = Cards::of(&files::path_through(&folder), node);
        match cards.ask()? {
            Reply::Answered => return Err(Error::NotGone(node.clone())),
            Reply::Nobody if records.keys_of(node)?.is_empty() => return Ok(Vec::new()),
            Reply::Nobody => return Err(Error::CannotAsk(node.clone())),
            Reply::Silence(_) => {}
        }
        // The volumes' locks are not taken, as the node may have died with one.
        let mut released = Vec::new();
        for key in records.keys_of(node)? {
            if absence == Absence::Off || pool.allows_many_nodes(&key)? {
                records.remove_those_of(node, &key)?;
                released.push(key);
            }
        }
        self.locks.end_all_of(node)?;
        // Should the node have returned meanwhile, either of these makes it claim its mounts again.
        if records.keys_of(node)?.is_empty() { cards.clear() } else { cards.ask().map(drop) }?;
        if !released.is_empty() {
            tracing::info!(%node, volumes = released.len(), "released the volumes of a stopped node");
        }
        released.iter().map(|key| key.to_string().parse()).collect()
    }
}
