//! The proof that a node has lost a volume: a majority of its replicas is cut off from that node, and has quorum.
//!
//! Only the other nodes' reports count for that. What LINSTOR shows of the node itself may be its last report.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::Mutex;

use super::inherited::Inherited;
use super::model::{Definition, Drbd, Replica, property};
use super::{Address, Api, Error};
use crate::volume::{Fence, FenceStatus, NodeId, Result, VolumeId};

/// The least promotion score of a replica whose own disk is up to date.
const UP_TO_DATE_SCORE: i32 = 10_100;

pub struct Quorum {
    api: Arc<Api>,
    round: Mutex<Round>,
}

/// A node that loses its storage network loses it for all its resources, so one resource a second is enough to look at.
#[derive(Default)]
struct Round {
    waiting: Vec<String>,
    /// For each disconnected node, a resource that shows the disconnection. These are checked every time.
    lost: BTreeMap<String, String>,
}

impl Quorum {
    pub fn new(api: Arc<Api>) -> Self {
        Self { api, round: Mutex::default() }
    }

    async fn missed_by_drbd(&self) -> Result<Vec<String>> {
        let mut round = self.round.lock().await;
        if round.waiting.is_empty() {
            let definitions = self.api.definitions().await?.into_iter().filter(Definition::is_made_by_a_driver);
            round.waiting = definitions.map(|definition| definition.name).collect();
        }
        let resources: BTreeSet<_> = round.waiting.pop().into_iter().chain(round.lost.values().cloned()).collect();
        let mut lost = BTreeMap::<String, _>::new();
        for resource in resources {
            let replicas = self.api.replicas(&resource).await?;
            let peers = replicas.iter().filter(|one| has_quorum(one)).filter_map(Replica::drbd).flat_map(Drbd::peers);
            lost.extend(peers.filter(|(_, is_up)| !is_up).map(|(peer, _)| (peer.into(), resource.clone())));
            let failing = replicas.iter().filter(|one| fails_io(one, &replicas));
            lost.extend(failing.map(|one| (one.node_name.clone(), resource.clone())));
        }
        for (node, resource) in lost.iter().filter(|(node, _)| !round.lost.contains_key(*node)) {
            tracing::warn!(node, resource, "DRBD has lost its connection to a node, or fails its I/O");
        }
        round.lost = lost;
        Ok(round.lost.keys().cloned().collect())
    }
}

#[async_trait]
impl Fence for Quorum {
    async fn suspects(&self) -> Result<BTreeSet<NodeId>> {
        let offline = self.api.satellites().await?.into_iter().filter(|node| !node.is_online()).map(|node| node.name);
        offline.chain(self.missed_by_drbd().await?).map(|name| name.parse()).collect()
    }

    async fn status(&self, id: &VolumeId, node: &NodeId) -> Result<FenceStatus> {
        let address = Address::of(id)?;
        let (definition, _) = self.api.volume(&address).await?;
        let quorum = Inherited::read(&self.api, &definition, property::QUORUM).await?;
        Ok(status(&quorum, &self.api.replicas(&address.resource).await?, node.as_str()))
    }

    /// Only checks that DRBD has cut the node off, since stowage has no way to do so itself.
    async fn cut_off(&self, id: &VolumeId, node: &NodeId) -> Result<()> {
        match self.status(id, node).await? {
            FenceStatus::Lost(_) => Ok(()),
            FenceStatus::Present(evidence)
            | FenceStatus::Failing(evidence)
            | FenceStatus::NoQuorum(evidence)
            | FenceStatus::Unprovable(evidence) => {
                Err(Error::NotFenced { id: id.clone(), node: node.to_string(), evidence }.into())
            }
        }
    }
}

/// Whether the replica could become primary, or is primary.
pub fn has_quorum(replica: &Replica) -> bool {
    let Some(drbd) = replica.drbd() else { return false };
    drbd.may_promote == Some(true) || replica.is_in_use() && drbd.promotion_score.is_some_and(|score| score > 0)
}

/// LINSTOR does not pass on DRBD's `force-io-failures`, but since drbd-utils 9.28 that makes the promotion score zero. The
/// other causes of a zero are a lack of quorum or of data, which a secondary has if it is connected to all that have them.
fn fails_io(replica: &Replica, all: &[Replica]) -> bool {
    let is_linked =
        |peer: &Replica| link(peer, &replica.node_name) == Some(true) && link(replica, &peer.node_name) == Some(true);
    let quorate = || all.iter().filter(|peer| has_quorum(peer));
    let is_up_to_date = |peer: &Replica| peer.drbd().and_then(|drbd| drbd.promotion_score) >= Some(UP_TO_DATE_SCORE);
    replica.drbd().is_some_and(|drbd| drbd.promotion_score == Some(0))
        && !replica.is_in_use()
        && !replica.is_tiebreaker()
        && !replica.flags.is_deleted()
        && quorate().all(is_linked)
        && quorate().any(is_up_to_date)
}

pub fn status(quorum: &Inherited, replicas: &[Replica], node: &str) -> FenceStatus {
    if replicas.iter().any(|replica| replica.is_on(node) && fails_io(replica, replicas)) {
        return FenceStatus::Failing(
            "DRBD there is connected again, but was demoted by force and fails all I/O".into(),
        );
    }
    let others = || replicas.iter().filter(|replica| !replica.is_on(node));
    if let Some(peer) = others().find(|replica| link(replica, node) == Some(true)) {
        return FenceStatus::Present(format!("DRBD on {} is still connected to it", peer.node_name));
    }
    // Under any smaller number, both sides of a partition could have quorum.
    let mut rules = replicas.iter().map(|one| (&one.node_name, quorum.on(one).unwrap_or("off".into())));
    if let Some((place, rule)) = rules.find(|(_, rule)| !["majority", "all"].contains(&rule.as_str())) {
        return FenceStatus::Unprovable(format!(
            "its DRBD quorum is {rule} on {place}, so a node that is cut off may go on writing; give it two replicas and \
             a third node, or three replicas, and no quorum but majority or all"
        ));
    }
    let is_member = replicas.iter().any(|replica| replica.is_on(node) && !replica.flags.is_deleted());
    let Some(survivor) = others().find(|replica| has_quorum(replica)) else {
        return FenceStatus::NoQuorum("no other node has both quorum and up-to-date data".into());
    };
    if !is_member {
        return FenceStatus::Lost("LINSTOR has no resource for it there".into());
    }
    if may_have_quorum(replicas, node) {
        return FenceStatus::Unprovable("it may have quorum with the nodes whose satellites do not report".into());
    }
    FenceStatus::Lost(format!("DRBD on {} has quorum and has lost its connection to it", survivor.node_name))
}

/// Whether `replica` says that it is connected to `node`. `None` if it does not say.
fn link(replica: &Replica, node: &str) -> Option<bool> {
    Some(replica.drbd()?.peers().find(|(peer, _)| peer.eq_ignore_ascii_case(node))?.1)
}

/// Follows `calc_quorum` in DRBD 9's `drbd_state.c`. A replica counts as connected to the node unless it denies that.
fn may_have_quorum(replicas: &[Replica], node: &str) -> bool {
    let members = || replicas.iter().filter(|one| !one.flags.is_deleted());
    let may_reach = |one: &&Replica| link(one, node) != Some(false);
    let share = |is_diskless: bool| {
        let voters = || members().filter(|one| one.is_diskless() == is_diskless);
        (voters().filter(may_reach).count() * 2).cmp(&voters().count())
    };
    // Diskless replicas vote only in a tie.
    let has_votes =
        matches!((share(false), share(true)), (Ordering::Greater, _) | (Ordering::Equal, Ordering::Greater));
    // A node with no disk needs no votes while it reaches one up-to-date peer that has quorum.
    let is_diskless = members().any(|one| one.is_on(node) && one.is_diskless());
    let mut disks_in_reach = members().filter(|one| one.holds_data()).filter(may_reach);
    has_votes || is_diskless && disks_in_reach.any(|peer| may_have_quorum(replicas, &peer.node_name))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Node `a` is the one in doubt. A replica whose link to `a` is `None` has its satellite offline.
    fn status_of_a(replicas: &[(&str, &[&str], Option<bool>)]) -> FenceStatus {
        let replica = |(node, flags, is_connected): &(&str, &[&str], Option<bool>)| {
            let drbd =
                json!({ "may_promote": true, "connections": { "a": { "connected": is_connected == &Some(true) } } });
            let (state, layer) = (is_connected.map(|_| json!({})), json!({ "type": "DRBD", "drbd": drbd }));
            json!({ "name": "data", "node_name": node, "flags": flags, "state": state, "layer_object": layer })
        };
        let replicas: Vec<_> = serde_json::from_value(replicas.iter().map(replica).collect::<Value>()).unwrap();
        status(&Inherited::of_definition(property::QUORUM, "majority"), &replicas, "a")
    }

    #[test]
    fn a_node_is_lost_only_if_those_that_may_still_reach_it_could_not_give_it_quorum() {
        let (a, b) = (("a", &[][..], None), ("b", &[][..], Some(false)));
        for third in [&[][..], &["DISKLESS"]] {
            assert!(matches!(status_of_a(&[a, b, ("c", third, Some(false))]), FenceStatus::Lost(_)));
            assert!(matches!(status_of_a(&[a, b, ("c", third, Some(true))]), FenceStatus::Present(_)));
            assert!(matches!(status_of_a(&[a, b, ("c", third, None)]), FenceStatus::Unprovable(_)));
        }
        let two_of_five_dead = [a, b, ("c", &[], Some(false)), ("d", &[], Some(false)), ("e", &[], None)];
        assert!(matches!(status_of_a(&two_of_five_dead), FenceStatus::Lost(_)));
    }

    #[test]
    fn a_diskless_node_is_not_lost_while_it_may_reach_one_peer_that_has_quorum() {
        // The satellites on `a` and `d` are offline. The other two have lost `a`.
        let status_of_a = |d_is_connected: bool| {
            let links = json!({ "a": { "connected": false }, "d": { "connected": d_is_connected } });
            let layer = json!({ "type": "DRBD", "drbd": { "may_promote": true, "connections": links } });
            let survivor = |node| json!({ "name": "data", "node_name": node, "state": {}, "layer_object": layer });
            let silent = |node, flags: &[&str]| json!({ "name": "data", "node_name": node, "flags": flags });
            let replicas = json!([silent("a", &["DISKLESS"]), survivor("b"), survivor("c"), silent("d", &[])]);
            let replicas: Vec<_> = serde_json::from_value(replicas).unwrap();
            status(&Inherited::of_definition(property::QUORUM, "majority"), &replicas, "a")
        };

        assert!(matches!(status_of_a(true), FenceStatus::Unprovable(_)));
        assert!(matches!(status_of_a(false), FenceStatus::Lost(_)));
    }
}
