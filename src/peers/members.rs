//! The nodes that keep a pool, and declaring one of them stopped or gone for good.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;

use super::protocol::{Forget, Hello, ReleaseNode};
use super::{Answers, Cluster, Reachability};
use crate::pool::Pool;
use crate::settings::Mode;
use crate::volume::{Absence, Error, ErrorKind, Members, NodeInfo, NodeLabel, Result, VolumeId};

pub struct PoolMembers {
    /// The pool is opened only if there is no cluster.
    pub pool: Pool,
    pub cluster: Option<Arc<Cluster>>,
    pub mode: Mode,
    /// `--forget-nodes`.
    pub flagged: BTreeSet<NodeLabel>,
}

#[async_trait]
impl Members for PoolMembers {
    async fn list(&self) -> Result<Vec<NodeInfo>> {
        let Reachability { answering: up, failures, pool_problems, evacuating } = match &self.cluster {
            Some(cluster) => cluster.greet_everyone().await,
            None => Reachability { answering: [self.pool.node().clone()].into(), ..Reachability::default() },
        };
        let forgotten = self.forgotten().await?;
        let known = |name: &NodeLabel| NodeInfo {
            name: Some(name.clone()),
            answers: up.contains(name),
            forgotten: forgotten.contains(name),
            evacuating: evacuating.contains(name),
            problem: pool_problems.get(name).map(Error::to_string),
        };
        let silent = |error: &Error| NodeInfo {
            name: error.unreachable_node().cloned(),
            answers: false,
            forgotten: false,
            evacuating: false,
            problem: Some(error.to_string()),
        };
        Ok(up.union(&forgotten).map(known).chain(failures.iter().map(silent)).collect())
    }

    async fn forgotten(&self) -> Result<BTreeSet<NodeLabel>> {
        let Some(cluster) = &self.cluster else { return Ok(&self.pool.forgotten().await? | &self.flagged) };
        Ok(cluster.forgotten().await)
    }

    /// The record is kept in the pools, so it outlasts any controller and every controller learns of it.
    async fn forget(&self, node: NodeLabel, undo: bool) -> Result<Vec<NodeLabel>> {
        self.check_is_controller()?;
        if undo && self.flagged.contains(&node) {
            return Err(Error::Forgotten(node));
        }
        if !undo && self.is_alive(&node).await {
            return Err(Error::NotGone(node));
        }
        // A shared pool can ask the node without any peers, but a peer of an earlier release cannot.
        let is_shared = self.pool.owner().is_none();
        if !undo
            && is_shared
            && let Err(error) = self.release(node.clone(), Absence::Off).await
            && error.kind() == ErrorKind::Blocked
        {
            return Err(error);
        }
        match &self.cluster {
            Some(cluster) => forget_everywhere(cluster, node, undo).await,
            None if is_shared || undo => {
                self.pool.rule(node, !undo, None).await.map(|()| vec![self.pool.node().clone()])
            }
            None => Err(Error::Unsupported("this driver has no peers; run this where the controller runs".into())),
        }
    }

    async fn forget_lost_pool(&self, node: NodeLabel) -> Result<()> {
        self.check_is_controller()?;
        match self.cluster.as_ref().filter(|cluster| cluster.keeps_catalogs) {
            Some(cluster) => cluster.forget_lost_pool(&node).await,
            None => Err(Error::Unsupported("only the local backend with peers remembers each node's pool".into())),
        }
    }

    async fn release(&self, node: NodeLabel, absence: Absence) -> Result<Vec<VolumeId>> {
        let Some(cluster) = &self.cluster else { return self.pool.release_node(node, absence).await };
        if cluster.keeps_catalogs {
            return Err(Error::NothingToRelease);
        }
        // A node of an earlier release does not answer through the pool, and cannot read this request. If it is the
        // node in question, its failure shows it to be alive. Otherwise the next node is asked.
        let request = ReleaseNode(node.clone(), absence);
        match cluster.ask(&node, request.clone()).await {
            Ok(released) => Ok(released),
            Err(Error::Remote { kind: ErrorKind::Internal, .. }) => Err(Error::NotGone(node)),
            Err(_) => cluster.ask_any(request, &[ErrorKind::Internal]).await,
        }
    }
}

impl PoolMembers {
    /// A process that only mounts could not tell whether a node still answers.
    fn check_is_controller(&self) -> Result<()> {
        self.mode.serves_controller().then_some(()).ok_or(Error::NoController)
    }

    /// A slow answer is waited for, and a refusal counts as an answer.
    async fn is_alive(&self, node: &NodeLabel) -> bool {
        let Some(cluster) = &self.cluster else { return self.pool.node() == node };
        let Answers { given, failures } = cluster.ask_everyone(Hello).await;
        let is_its =
            |error: &Error| matches!(error, Error::Remote { node: it, .. } | Error::Namesakes(it) if it == node);
        given.contains_key(node) || failures.iter().any(is_its)
    }
}

async fn forget_everywhere(cluster: &Cluster, node: NodeLabel, undo: bool) -> Result<Vec<NodeLabel>> {
    // One leftover record makes the node count as forgotten while no later ruling is reachable, so an undo must reach
    // all.
    let must_reach_all = undo && cluster.keeps_catalogs;
    let is_anothers = |error: &Error| error.unreachable_node() != Some(&node);
    if must_reach_all && let Some(error) = cluster.greet_everyone().await.failures.into_iter().find(is_anothers) {
        return Err(error);
    }
    // A node that missed the `forget` still has a catalog of this node, and an undo must not revive it.
    let mut number = None;
    if cluster.keeps_catalogs {
        let last = cluster.sync_catalogs().await.rulings().get(&node).map_or(0, |ruling| ruling.number);
        number = Some(last.saturating_add(1));
    }
    let Answers { given, failures } = cluster.ask_everyone(Forget { node: node.clone(), undo, number }).await;
    if cluster.keeps_catalogs {
        cluster.sync_catalogs().await;
    }
    match failures.into_iter().find(|error| given.is_empty() || is_anothers(error)) {
        Some(error) if given.is_empty() || must_reach_all => Err(error),
        _ if undo && cluster.forgotten().await.contains(&node) => Err(Error::Forgotten(node)),
        _ => Ok(given.into_keys().collect()),
    }
}
