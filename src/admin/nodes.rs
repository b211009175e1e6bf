//! The nodes that keep a pool, and declaring one of them gone for good.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Admin;
use crate::backend::peers::{Answers, Attendance, Request};
use crate::volume::{Absence, Error, ErrorKind, NodeLabel, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeInfo {
    /// `None` for an address that has never answered.
    pub name: Option<NodeLabel>,
    pub answers: bool,
    pub forgotten: bool,
    /// Why it does not answer, or if it does, what is wrong with its pool.
    pub problem: Option<String>,
}

impl Admin {
    pub async fn list_nodes(&self) -> Result<Vec<NodeInfo>> {
        let (Attendance { answering: up, failures, pool_problems }, forgotten) = match (&self.cluster, &self.pool) {
            (Some(cluster), _) => (cluster.greet_everyone().await, cluster.forgotten().await),
            (None, Some(pool)) => {
                let answering = BTreeSet::from([pool.node().clone()]);
                (
                    Attendance { answering, failures: Vec::new(), pool_problems: BTreeMap::new() },
                    pool.forgotten().await?,
                )
            }
            (None, None) => return Err(self.has_no_nodes()),
        };
        let known = |name: &NodeLabel| NodeInfo {
            name: Some(name.clone()),
            answers: up.contains(name),
            forgotten: forgotten.contains(name),
            problem: pool_problems.get(name).map(Error::to_string),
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
        // This asks the node through the pool, which takes no peers. Peers of an earlier release cannot do it.
        if !undo
            && self.info.backend == "shared"
            && let Err(error) = self.volumes()?.release_node(node.clone(), Absence::Off).await
            && error.kind() == ErrorKind::Blocked
        {
            return Err(error);
        }
        let Some(cluster) = &self.cluster else {
            let pool = self.pool.as_ref().ok_or_else(|| self.has_no_nodes())?;
            if self.info.backend == "local" && !undo {
                return Err(Error::Unsupported("this driver has no peers; run this where the controller runs".into()));
            }
            return pool.set_forgotten(node, !undo).await.map(|()| vec![pool.node().clone()]);
        };
        // Where no later ruling is within reach, one record is enough to count. So none may be left by an undo.
        let must_reach_all = undo && cluster.keeps_catalogs();
        let is_anothers = |error: &Error| error.silent_node().as_ref() != Some(&node);
        if must_reach_all && let Some(error) = cluster.greet_everyone().await.failures.into_iter().find(is_anothers) {
            return Err(error);
        }
        // A node that was away for the forgetting still has a catalog of this one, which an undo must not revive.
        let mut number = None;
        if cluster.keeps_catalogs() {
            let last = cluster.sync_catalogs().await.rulings().get(&node).map_or(0, |ruling| ruling.number);
            number = Some(last.saturating_add(1));
        }
        let Answers::<()> { given, failures } =
            cluster.ask_everyone(&Request::Forget { node: node.clone(), undo, number }).await;
        if cluster.keeps_catalogs() {
            cluster.sync_catalogs().await;
        }
        match failures.into_iter().find(|error| given.is_empty() || is_anothers(error)) {
            Some(error) if given.is_empty() || must_reach_all => Err(error),
            _ if undo && cluster.forgotten().await.contains(&node) => Err(Error::Forgotten(node)),
            _ => Ok(given.into_keys().collect()),
        }
    }

    pub(super) async fn forget_lost_pool(&self, node: NodeLabel) -> Result<Vec<NodeLabel>> {
        if !self.info.serves_controller {
            return Err(Error::NoController);
        }
        let Some(cluster) = self.cluster.as_ref().filter(|cluster| cluster.keeps_catalogs()) else {
            return Err(Error::Unsupported("only the local backend with peers remembers each node's pool".into()));
        };
        cluster.forget_lost_pool(&node).await.map(|()| vec![node])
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
