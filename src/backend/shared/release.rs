//! Freeing what a stopped node had mounted.

use super::Shared;
use super::presence::Cards;
use crate::host::files;
use crate::volume::{Absence, Error, NodeLabel, Result, VolumeId};

impl Shared {
    /// See [`Volumes::release_node`](crate::volume::Volumes::release_node).
    pub(super) fn release_stopped_node(&self, node: &NodeLabel, absence: Absence) -> Result<Vec<VolumeId>> {
        let pool = self.pool.open_folder()?;
        let cards = Cards::of(&files::path_through(&pool), node);
        if cards.is_answered()? {
            return Err(Error::NotGone(node.clone()));
        }
        // The volumes' locks are not taken, as the node may have died with one. Should it return at this instant, the
        // loss of its card makes it claim its mounts again.
        let mut released = Vec::new();
        for key in self.scope.claims.keys_of(node)? {
            if absence == Absence::Off || self.pool.is_directory(&key)? {
                self.scope.claims.remove_those_of(node, &key)?;
                released.push(key);
            }
        }
        self.scope.locks.end_all_of(node)?;
        cards.clear()?;
        if !released.is_empty() {
            tracing::info!(%node, volumes = released.len(), "released the volumes of a stopped node");
        }
        released.iter().map(|key| key.to_string().parse()).collect()
    }
}
