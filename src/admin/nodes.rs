//! The nodes that keep a pool, and declaring one of them gone for good.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Admin;
use crate::backend::peers::{Answers, Request};
use crate::volume::{Error, NodeLabel, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeInfo {
    /// `None` for an address that has never answered.
    pub name: Option<NodeLabel>,
    pub answers: bool,
    pub forgotten: bool,
    pub problem: Option<String>,
}

impl Admin {
    pub async fn list_nodes(&self) -> Result<Vec<NodeInfo>> {
        let (up, failures, forgotten) = match (&self.cluster, &self.pool) {
            (Some(cluster), _) => {
                let Answers { given, failures } = cluster.greet_everyone().await;
                (given.into_keys().collect(), failures, cluster.forgotten().await)
            }
            (None, Some(pool)) => (BTreeSet::from([pool.node().clone()]), Vec::new(), pool.forgotten().await?),
            (None, None) => return Err(self.has_no_nodes()),
        };
        let known = |name: &NodeLabel| NodeInfo {
            name: Some(name.clone()),
            answers: up.contains(name),
            forgotten: forgotten.contains(name),
            problem: None,
        };
        let silent = |error: &Error| NodeInfo {
            name: error.silent_node(),
            answers: false,
            forgotten: false,
            problem: Some(error.to_string()),
        };
        Ok(up.union(&forgotten).map(known).chain(failures.iter().map(silent)).collect())
    }

    /// The record is kept in the pools, so it outlasts any controller and every controller learns of it.
    pub(super) async fn forget(&self, node: NodeLabel, undo: bool) -> Result<Vec<NodeLabel>> {
        // A process that only mounts knows no peers, so it could not tell whether the node still answers.
        if !self.info.serves_controller {
            return Err(Error::NoController);
        }
        if !undo && self.shows_life(&node).await {
            return Err(Error::NotGone(node));
        }
        let Some(cluster) = &self.cluster else {
            let pool = self.pool.as_ref().ok_or_else(|| self.has_no_nodes())?;
            if self.info.backend == "local" && !undo {
                return Err(Error::Unsupported("this driver has no peers; run this where the controller runs".into()));
            }
            return pool.set_forgotten(node, !undo).await.map(|()| vec![pool.node().clone()]);
        };
        let Answers::<()> { given, failures } =
            cluster.ask_everyone(&Request::Forget { node: node.clone(), undo }).await;
        // One record is enough to count, so none may be left when it is taken back. A shared pool has only one.
        let must_reach_all = undo && self.info.backend == "local";
        match failures.into_iter().find(|error| given.is_empty() || error.silent_node().as_ref() != Some(&node)) {
            Some(error) if given.is_empty() || must_reach_all => Err(error),
            _ if undo && cluster.forgotten().await.contains(&node) => Err(Error::Forgotten(node)),
            _ => Ok(given.into_keys().collect()),
        }
    }

    /// A slow answer is waited for, and a refusal counts as one.
    async fn shows_life(&self, node: &NodeLabel) -> bool {
        let Some(cluster) = &self.cluster else { return self.pool.as_ref().is_some_and(|pool| pool.node() == node) };
        let Answers::<()> { given, failures } = cluster.ask_everyone(&Request::Hello).await;
        let is_its =
            |error: &Error| matches!(error, Error::Remote { node: it, .. } | Error::Namesakes(it) if it == node);
        given.contains_key(node) || failures.iter().any(is_its)
    }

    fn has_no_nodes(&self) -> Error {
        let backend = &self.info.backend;
        Error::Unsupported(format!(
            "the {backend} backend keeps no record of nodes; remove the node with its own tools"
        ))
    }
}
