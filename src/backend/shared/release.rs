//! Freeing what a stopped node had mounted.

use super::Shared;
use super::presence::{Cards, Reply};
use crate::host::files;
use crate::volume::{Absence, Error, NodeLabel, Result, VolumeId};

impl Shared {
    /// See [`Volumes::release_node`](crate::volume::Volumes::release_node).
    pub(super) fn release_stopped_node(&self, node: &NodeLabel, absence: Absence) -> Result<Vec<VolumeId>> {
        let (pool, claims) = (self.pool.open_folder()?, &self.scope.claims);
        let cards = Cards::of(&files::path_through(&pool), node);
        match cards.ask()? {
            Reply::Answered => return Err(Error::NotGone(node.clone())),
            Reply::Nobody if claims.keys_of(node)?.is_empty() => return Ok(Vec::new()),
            Reply::Nobody => return Err(Error::CannotAsk(node.clone())),
            Reply::Silence(_) => {}
        }
        // The volumes' locks are not taken, as the node may have died with one.
        let mut released = Vec::new();
        for key in claims.keys_of(node)? {
            if absence == Absence::Off || self.pool.is_directory(&key)? {
                claims.remove_those_of(node, &key)?;
                released.push(key);
            }
        }
        self.scope.locks.end_all_of(node)?;
        // Should the node have returned meanwhile, either of these makes it claim its mounts again.
        if claims.keys_of(node)?.is_empty() { cards.clear() } else { cards.ask().map(drop) }?;
        if !released.is_empty() {
            tracing::info!(%node, volumes = released.len(), "released the volumes of a stopped node");
        }
        released.iter().map(|key| key.to_string().parse()).collect()
    }
}
