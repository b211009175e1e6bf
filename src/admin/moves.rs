//! Moves as an operator wants to see them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Admin;
use crate::volume::{Error, MoveStatus, Moves, NodeLabel, Result};

#[derive(Default, Serialize, Deserialize)]
pub struct MoveList {
    pub items: Vec<MoveStatus>,
    /// The nodes whose moves are among the items.
    pub heard: BTreeSet<NodeLabel>,
    /// Why others are not.
    pub gaps: Vec<String>,
}

impl Admin {
    pub(super) async fn list_moves(&self) -> MoveList {
        let Some(moves) = &self.backend.moves else { return MoveList::default() };
        let all = moves.list().await;
        let gaps = all.gaps.iter().map(Error::to_string).collect();
        MoveList { items: all.items, heard: all.nodes.unwrap_or_default(), gaps }
    }

    pub(super) fn moves(&self) -> Result<&dyn Moves> {
        self.backend.moves.as_deref().ok_or_else(|| match (self.backend.features.is_node_local, self.info.backend) {
            (false, backend) => Error::Unsupported(format!(
                "a volume of the {backend} backend is not tied to one node; run its workload on the other node"
            )),
            _ if !self.info.serves_controller => Error::NoController,
            _ => Error::Unsupported(
                "this driver knows no other node; list the nodes in --peers, or add a pool with --extra-pool".into(),
            ),
        })
    }
}
