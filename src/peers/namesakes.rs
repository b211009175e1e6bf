//! Finds the old copies on a node that has returned after its volumes were restored on others.

use std::collections::BTreeMap;

use super::Cluster;
use super::protocol::{Get, Supersede};
use crate::pool::catalog::Holdings;
use crate::pool::{EntryKind, Key};
use crate::volume::{BackupId, NodeLabel, Result, VolumeId};

impl Cluster {
    /// What fails is left for the next round.
    pub(super) async fn settle_namesakes(&self, pools: impl Iterator<Item = &Holdings>) {
        let mut holders = BTreeMap::<_, Vec<_>>::new();
        for Holdings { pool, entries, .. } in pools {
            let volumes = entries.iter().filter(|key| key.kind == EntryKind::Volumes);
            volumes.for_each(|key| holders.entry(key).or_default().push(&pool.node));
        }
        holders.retain(|_, nodes| nodes.len() > 1);
        for (key, nodes) in holders {
            if let Err(error) = self.settle(key, nodes).await {
                tracing::warn!(volume = %key, %error, "cannot compare two volumes of one name");
            }
        }
    }

    /// The two copies of a move were made at the same time, and so neither supersedes the other.
    async fn settle(&self, key: &Key, nodes: Vec<&NodeLabel>) -> Result<()> {
        let mut copies = Vec::new();
        for node in nodes {
            copies.push((node, self.ask(node, Get(VolumeId::made(key.id(Some(node))))).await?));
        }
        copies.retain(|(_, volume)| volume.description.birth.is_some() && !volume.description.is_superseded);
        for (by, restored) in copies.iter().filter(|(_, it)| BackupId::in_origin(it.origin.as_ref()).is_some()) {
            for (node, old) in copies.iter().filter(|(_, it)| it.description.birth < restored.description.birth) {
                self.ask(node, Supersede { id: old.id.clone(), by: (*by).clone() }).await?;
                tracing::warn!(volume = %old.id, by = %restored.id, "set aside the old copy of a restored volume");
            }
        }
        Ok(())
    }
}
