//! Keeps one name to one volume or snapshot, whichever node is down.
//!
//! A survey finds an entry on a node that answers, and the catalogs find one on a node that does not. A new entry is
//! announced to all of them before it is made. Two majorities share a node, so a survey that reaches a majority learns
//! of every announcement that reached one. Nothing is locked, so a controller that dies holds up no retry.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;

use crate::peers::protocol::{self, Announce, Request, Withdraw};
use crate::peers::{Cluster, PeerError, Survey};
use crate::pool::Key;
use crate::pool::catalog::{PoolRef, Rival};
use crate::volume::{Error, ErrorKind, Name, NodeLabel, Placement, Result};

/// How long the other nodes get to record an announcement once a majority has.
const GRACE: Duration = Duration::from_millis(500);

const TOO_FEW: &str = "no more than half of the nodes answer";
const UNKNOWN: &str = "the nodes that answer do not know all that another holds";
const UNRECORDED: &str = "too few nodes can record it";

pub struct Naming<'a> {
    pub cluster: &'a Cluster,
    pub name: &'a Name,
    pub key: &'a Key,
    pub survey: Survey,
}

impl Naming<'_> {
    /// The allowed node that has the entry. `None` if no node is known to have it.
    pub fn find(&mut self, allows: impl Fn(&NodeLabel) -> bool, difference: &'static str) -> Result<Option<NodeLabel>> {
        let survey = &mut self.survey;
        let holders =
            survey.present.iter().filter(|(_, it)| it.status.has_it && !it.status.is_superseded).map(|(node, _)| node);
        match holders.min_by_key(|node| (!allows(node), survey.forgotten.contains(node))) {
            Some(holder) if allows(holder) => return Ok(Some(holder.clone())),
            Some(_) => return Err(Error::NameTaken { name: self.name.clone(), difference }),
            None => {}
        }
        let silent_holder = self.on_record().find(|node| !self.survey.present.contains_key(node)).cloned();
        silent_holder.map_or(Ok(None), |node| Err(self.survey.why_absent(&node)))
    }

    /// The nodes whose catalogs have the entry.
    pub fn on_record(&self) -> impl Iterator<Item = &NodeLabel> {
        let catalogs = self.survey.catalogs().filter(|it| it.has_it && !self.survey.is_given_up(&it.pool));
        catalogs.map(|catalog| &catalog.pool.node)
    }

    /// Fails unless the survey would have found the entry on any node that `placement` allows.
    pub fn check_none_is_hidden(&mut self, placement: &Placement) -> Result<()> {
        let survey = &self.survey;
        let hidden: Vec<_> = survey.absent().filter(|node| placement.allows(node)).cloned().collect();
        if hidden.is_empty() && !survey.has_unnamed() {
            return Ok(());
        }
        let overviews: Option<Vec<_>> = survey.present.values().map(|present| present.overview()).collect();
        let none_was_missed =
            overviews.as_ref().is_some_and(|all| all.iter().all(|one| one.history.has_always_kept_catalogs));
        let is_known = |node: &NodeLabel| {
            let mut catalogs = survey.catalogs().filter(|catalog| catalog.pool.node == *node).peekable();
            overviews.is_some() && (catalogs.peek().is_some() || none_was_missed) && catalogs.all(|it| it.is_complete)
        };
        let unknown = hidden.iter().find(|node| !is_known(node));
        let reason = if !self.is_majority(survey.present.keys()) {
            TOO_FEW
        } else if unknown.is_some() || survey.has_unnamed() && !none_was_missed {
            UNKNOWN
        } else {
            return Ok(());
        };
        let cause = unknown.map(|node| self.survey.why_absent(node)).or_else(|| self.survey.any_failure());
        Err(self.unsafe_because(reason, cause.unwrap_or(Error::NoPeers)))
    }

    /// Makes the entry on a node that is present. `choices` are the nodes that a repeat of the request could go to,
    /// or `None` if it could go to no other.
    pub async fn make<R: Request>(&self, pool: &PoolRef, choices: Option<&Placement>, request: R) -> Result<R::Reply> {
        let outcome = match self.announce(pool, choices).await {
            Ok(()) => match self.cluster.ask(&pool.node, request).await {
                // It may have been made all the same.
                Err(error) if error.kind() == ErrorKind::Unreachable => return Err(error),
                outcome => outcome,
            },
            Err(error) => Err(error),
        };
        if outcome.is_err() && matches!(self.is_on(&pool.node).await, Ok(false)) {
            withdraw(&self.survey, self.key, &pool.node).await;
        }
        outcome
    }

    async fn announce(&self, pool: &PoolRef, choices: Option<&Placement>) -> Result<()> {
        self.cluster.sync_if_unacquainted(&self.survey).await;
        let request = &Announce { pool: pool.clone(), key: self.key.clone() };
        let mut asking = FuturesUnordered::new();
        for (node, present) in &self.survey.present {
            // A node that keeps no catalogs is no reason to refuse. A survey that includes it does not rely on them.
            asking.push(async move {
                match present.overview() {
                    Some(_) => (node, present.member.ask_patiently(node, request.clone()).await),
                    None => (node, Ok(Vec::new())),
                }
            });
        }
        let (mut recorded, mut rivals, mut failure) = (Vec::new(), Vec::new(), None);
        loop {
            let answer = match self.is_majority(recorded.iter().copied()) {
                true => tokio::time::timeout(GRACE, asking.next()).await.ok().flatten(),
                false => asking.next().await,
            };
            match answer {
                Some((node, Ok(found))) => {
                    recorded.push(node);
                    rivals.extend(found);
                }
                Some((node, Err(error))) if choices.is_some_and(|choices| choices.allows(node)) => {
                    failure = Some(error)
                }
                Some((_, Err(_))) => {}
                None => break,
            }
        }
        if let Some(cause) = failure.filter(|_| !self.is_majority(recorded.into_iter())) {
            return Err(self.unsafe_because(UNRECORDED, cause));
        }
        for Rival { pool, is_recent } in rivals {
            if !self.survey.is_given_up(&pool) && (is_recent || self.is_on(&pool.node).await?) {
                return Err(Error::Busy(format!("{:?}", self.name)));
            }
        }
        Ok(())
    }

    /// Whether the node has the entry, or is at work on it.
    async fn is_on(&self, node: &NodeLabel) -> Result<bool> {
        let status = self.cluster.ask(node, protocol::Survey { key: self.key.clone() }).await?;
        Ok(status.has_it && !status.is_superseded || status.overview.is_some_and(|overview| overview.is_busy))
    }

    fn is_majority<'n>(&self, nodes: impl Iterator<Item = &'n NodeLabel>) -> bool {
        let counts = |node: &&NodeLabel| !self.survey.forgotten.contains(node);
        2 * nodes.filter(counts).count()
            > self.survey.present.keys().filter(counts).count() + self.survey.absent_count()
    }

    fn unsafe_because(&self, reason: &'static str, cause: Error) -> Error {
        PeerError::NameUnsafe { name: self.name.clone(), reason, cause: cause.into() }.into()
    }
}

/// Frees the name of something that is not on `node`. A catalog that misses this is put right by the next sync.
pub async fn withdraw(survey: &Survey, key: &Key, node: &NodeLabel) {
    let request = Withdraw { key: key.clone(), node: node.clone() };
    join_all(survey.present.values().map(|present| present.member.ask_briefly(request.clone()))).await;
}
