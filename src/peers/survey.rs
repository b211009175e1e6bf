//! Asks all local pools for their state, and uses their catalogs for those that do not answer.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;

use super::protocol::{self, Hello, Offer, ReplacePools};
use super::stream::{Offered, Pickup};
use super::{Cluster, Member, PeerError, PoolStatus};
use crate::pool::catalog::{Overview, PoolRef, Ruling, Summary};
use crate::pool::{Key, MoveError, Standing};
use crate::volume::{Error, NodeLabel, Peer, Result};

/// Which nodes answer, and why the others do not.
#[derive(Default)]
pub struct Reachability {
    pub answering: BTreeSet<NodeLabel>,
    pub failures: Vec<Error>,
    /// The errors of nodes that answer, but cannot use their pools or have lost them.
    pub pool_problems: BTreeMap<NodeLabel, Error>,
    pub evacuating: BTreeSet<NodeLabel>,
}

pub struct Present {
    pub member: Member,
    pub pool: PoolRef,
    pub status: PoolStatus,
}

#[derive(Default)]
pub struct Survey {
    /// The nodes that answered from the pools that they are known by.
    pub present: BTreeMap<NodeLabel, Present>,
    pub forgotten: BTreeSet<NodeLabel>,
    /// Every other node that has a name, and why it is not present.
    absent: BTreeMap<NodeLabel, Error>,
    /// The absent nodes that hold data and are on no list.
    unlisted: BTreeSet<NodeLabel>,
    /// The absent nodes that answered from another pool than the one with their data.
    lost: BTreeMap<NodeLabel, Present>,
    /// An error for each silent address whose node is unknown.
    unnamed: Vec<Error>,
    /// Why the list of peers may be incomplete.
    pub discovery_failures: Vec<Error>,
}

impl Cluster {
    pub async fn survey(&self, key: &Key) -> Survey {
        let (members, discovery_failures) = self.members_past_and_present().await;
        let request = protocol::Survey { key: key.clone() };
        let outcomes = join_all(members.iter().map(|member| member.ask_briefly(request.clone()))).await;
        let mut survey = Survey { discovery_failures, ..Survey::default() };
        let mut silent = Vec::new();
        for (member, outcome) in members.into_iter().zip(outcomes) {
            match (member.node(), outcome) {
                (Some(node), Ok(status)) => {
                    let pool = PoolRef::new(node.clone(), &member.pool_id().unwrap_or_default());
                    survey.present.entry(node).or_insert(Present { member, pool, status });
                }
                _ if member.has_left_empty() => {}
                (_, outcome) => silent.extend(outcome.err().map(|error| (member, error))),
            }
        }
        let recalled = survey.rulings().into_iter().filter(|(_, ruling)| !ruling.is_forgotten);
        self.last_survey.lock().recalled = recalled.map(|(node, _)| node).collect();
        survey.forgotten = self.forgotten().await;
        silent.into_iter().for_each(|(member, error)| survey.add_silent(&member, error));
        for node in survey.present.keys().cloned().collect::<Vec<_>>() {
            if let Err(error) = self.check_unique(&node).await {
                survey.present.remove(&node);
                survey.absent.insert(node, error);
            }
        }
        survey.add_remembered();
        self.last_survey.lock().lost = survey.lost.keys().cloned().collect();
        survey
    }

    /// A survey that is about no entry.
    pub async fn survey_pools(&self) -> Survey {
        self.survey(&Key::of_marker()).await
    }

    /// Fails unless `node` is present. That node gets longer to answer than the others.
    pub async fn survey_with(&self, node: &NodeLabel, key: &Key) -> Result<Survey> {
        self.insist_on(node, key, self.survey(key).await).await
    }

    /// Like [`Self::survey_with`], after a first survey.
    pub async fn insist_on(&self, node: &NodeLabel, key: &Key, mut survey: Survey) -> Result<Survey> {
        if !survey.has_heard(node) {
            match self.ask(node, Hello).await {
                Ok(()) => survey = self.survey(key).await,
                Err(Error::NotAPeer(_)) => {}
                Err(error) => return Err(error),
            }
        }
        if survey.present.contains_key(node) { Ok(survey) } else { Err(survey.why_absent(node)) }
    }

    /// Has `node` offer data to whichever node is given the result.
    pub async fn offer(&self, node: &NodeLabel, offered: Offered) -> Result<Pickup> {
        let ticket = self.ask(node, Offer(offered)).await?;
        let address = match self.address_of(node) {
            Some(address) => Some(address),
            None => self.survey_pools().await.catalogs().find_map(|it| it.address.filter(|_| it.pool.node == *node)),
        };
        Ok(Pickup { address: address.ok_or_else(|| Error::NotAPeer(node.clone()))?, ticket })
    }

    /// As of the last survey.
    pub fn has_lost_its_pool(&self, node: &NodeLabel) -> bool {
        self.last_survey.lock().lost.contains(node)
    }

    /// Gives up the pool that a node has lost. Its new pool keeps the record, so every controller learns of it.
    pub async fn forget_lost_pool(&self, node: &NodeLabel) -> Result<()> {
        let mut survey = self.survey_pools().await;
        let Some(Present { member, pool, .. }) = survey.lost.get(node) else {
            let is_sound = survey.present.contains_key(node);
            return Err(if is_sound { PeerError::NoLostPool(node.clone()).into() } else { survey.why_absent(node) });
        };
        member.ask_patiently(node, ReplacePools(survey.other_pools_of(pool))).await?;
        self.sync_catalogs().await;
        Ok(())
    }
}

impl Present {
    pub fn overview(&self) -> Option<&Overview> {
        self.status.overview.as_ref()
    }
}

impl Survey {
    /// Every catalog of every node that answered.
    pub fn catalogs(&self) -> impl Iterator<Item = &Summary> {
        self.overviews().flat_map(|overview| &overview.catalogs)
    }

    /// Fails for a node that is not present, or that must not be sent the requests about moves.
    pub fn standing(&self, node: &NodeLabel) -> Result<&Standing> {
        let present = self.present.get(node).ok_or_else(|| Error::NotAPeer(node.clone()))?;
        Ok(present.status.standing.as_ref().ok_or_else(|| MoveError::OldRelease(node.clone()))?)
    }

    /// Whether the node can be given data from another.
    pub fn takes_copies(&self, node: &NodeLabel) -> bool {
        self.standing(node).is_ok_and(|it| !it.is_evacuating) && !self.forgotten.contains(node)
    }

    /// The node that the entry in question has moved to from `owner`.
    pub fn successor(&self, owner: &NodeLabel) -> Option<&NodeLabel> {
        let has_left = self.present.get(owner).is_none_or(|present| !present.status.has_it);
        self.present.keys().find(|node| has_left && self.standing(node).is_ok_and(|it| it.former_nodes.contains(owner)))
    }

    /// The latest ruling on each node that has ever been forgotten.
    pub fn rulings(&self) -> BTreeMap<NodeLabel, Ruling> {
        let mut latest = BTreeMap::new();
        for (node, &ruling) in self.overviews().flat_map(|overview| &overview.rulings) {
            latest.entry(node.clone()).and_modify(|known| *known = ruling.max(*known)).or_insert(ruling);
        }
        latest
    }

    /// The nodes that may hold data and cannot be asked.
    pub fn absent(&self) -> impl Iterator<Item = &NodeLabel> {
        self.absent.keys().filter(|node| !self.forgotten.contains(node))
    }

    /// How many nodes are not present. A host name that does not resolve may be that of a node counted already.
    pub fn absent_count(&self) -> usize {
        (self.absent().count() + self.unnamed.len()).max(self.discovery_failures.len())
    }

    /// Whether some node that is not present has no name either.
    pub fn has_unnamed(&self) -> bool {
        self.absent_count() > self.absent().count()
    }

    pub fn why_absent(&mut self, node: &NodeLabel) -> Error {
        self.absent.remove(node).unwrap_or_else(|| Error::NotAPeer(node.clone()))
    }

    /// Why some node is absent. A node without a name is preferred.
    pub fn any_failure(&mut self) -> Option<Error> {
        let named = self.absent().next().cloned();
        self.unnamed.pop().or_else(|| self.discovery_failures.pop()).or_else(|| Some(self.why_absent(&named?)))
    }

    /// Whether what the pool held counts as deleted.
    pub fn is_given_up(&self, pool: &PoolRef) -> bool {
        let is_replaced = |present: &Present| {
            let history = present.overview().map(|overview| &overview.history);
            present.pool != *pool && history.is_some_and(|it| it.replaces_any || it.replaces.contains(pool))
        };
        self.forgotten.contains(&pool.node) || self.present.get(&pool.node).is_some_and(is_replaced)
    }

    /// The other pools that this pool's node is known to have had.
    pub(super) fn other_pools_of(&self, pool: &PoolRef) -> BTreeSet<PoolRef> {
        let pools = self.catalogs().map(|catalog| &catalog.pool);
        pools.filter(|other| other.node == pool.node && *other != pool).cloned().collect()
    }

    /// Whether the node answered, if only to refuse.
    pub(super) fn has_heard(&self, node: &NodeLabel) -> bool {
        self.present.contains_key(node) || self.lost.contains_key(node) || self.absent.get(node).is_some_and(is_refusal)
    }

    /// Whether the node is listed, or is known to hold data.
    pub(super) fn knows(&self, node: &NodeLabel) -> bool {
        self.present.contains_key(node) || self.absent.contains_key(node)
    }

    /// The failures that asking every listed node cannot reveal: an unlisted node, and an answer that may have come
    /// from the wrong pool.
    pub(super) fn into_gaps(self, has_answered: impl Fn(&NodeLabel) -> bool) -> Vec<Error> {
        let Self { absent, unlisted, lost, forgotten, .. } = self;
        let is_gap = |node: &NodeLabel| unlisted.contains(node) || lost.contains_key(node) || has_answered(node);
        let gaps = absent.into_iter().filter(|(node, error)| is_gap(node) && !is_refusal(error));
        gaps.filter(|(node, _)| !forgotten.contains(node)).map(|(_, error)| error).collect()
    }

    pub(super) fn into_reachability(self) -> Reachability {
        let answering: BTreeSet<_> =
            self.present.keys().chain(self.absent.keys().filter(|node| self.has_heard(node))).cloned().collect();
        let evacuating =
            answering.iter().filter(|node| self.standing(node).is_ok_and(|it| it.is_evacuating)).cloned().collect();
        let (pool_problems, silent): (BTreeMap<_, _>, _) =
            self.absent.into_iter().partition(|(node, _)| answering.contains(node));
        let silent = silent.into_iter().filter(|(node, _)| !self.forgotten.contains(node)).map(|(_, error)| error);
        let failures = self.discovery_failures.into_iter().chain(silent).chain(self.unnamed).collect();
        Reachability { answering, failures, pool_problems, evacuating }
    }

    fn overviews(&self) -> impl Iterator<Item = &Overview> {
        self.present.values().chain(self.lost.values()).filter_map(Present::overview)
    }

    fn add_silent(&mut self, member: &Member, mut error: Error) {
        if let (Member::Peer(link), Error::Unreachable { cause, .. }) = (member, &error) {
            let here = self.catalogs().filter(|it| it.address == Some(link.address)).map(|it| &it.pool.node);
            let last_here = here.filter(|node| !self.present.contains_key(node));
            if let Some(node) = last_here.min_by_key(|node| self.forgotten.contains(node)) {
                link.presume(node.clone());
            }
            // The address may have had no name when it failed.
            error = link.fail(link.health(), cause);
        }
        match member.node() {
            // A node may be known by two addresses, of which one is stale.
            Some(node) if self.present.contains_key(&node) => {}
            Some(node) => drop(self.absent.entry(node).or_insert(error)),
            None => self.unnamed.push(error),
        }
    }

    /// Compares the nodes that answered with the pools that are known to hold data.
    fn add_remembered(&mut self) {
        let with_data = self.catalogs().filter(|catalog| catalog.holds_data).map(|catalog| &catalog.pool);
        for pool in with_data.filter(|pool| !self.is_given_up(pool)).cloned().collect::<BTreeSet<_>>() {
            let node = pool.node.clone();
            if self.present.get(&node).is_some_and(|present| present.pool != pool) {
                self.lost.extend(self.present.remove_entry(&node));
                self.absent.insert(node.clone(), PeerError::LostPool(node).into());
            } else if !self.knows(&node) {
                let cause = "it holds volumes or snapshots, and has left the list of peers".into();
                self.absent.insert(node.clone(), Error::Unreachable { node: Peer::Named(node.clone()), cause });
                self.unlisted.insert(node);
            }
        }
    }
}

/// A node that cannot open its pool still answers a greeting, and itself refuses every other request.
fn is_refusal(error: &Error) -> bool {
    matches!(error, Error::Remote { .. } | Error::PoolUnusable { .. })
}
