//! The proof that a node has lost a volume: a majority of its replicas is cut off from that node, and has quorum.
//!
//! Only the survivors' word counts. What LINSTOR shows of the node itself is its last report, however old.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::Mutex;

use super::ids::Address;
use super::model::{Definition, Drbd, Replica, property};
use super::{Api, Error};
use crate::volume::{Fence, NodeId, Result, Standing, VolumeId};

pub struct Quorum {
    api: Arc<Api>,
    round: Mutex<Round>,
}

/// A node that loses its storage network loses it for all its resources, so one resource a second is enough to look at.
#[derive(Default)]
struct Round {
    waiting: Vec<String>,
    /// For each node that DRBD misses, a resource that shows it. These are looked at every time.
    witnesses: BTreeMap<String, String>,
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
        let resources: BTreeSet<_> = round.waiting.pop().into_iter().chain(round.witnesses.values().cloned()).collect();
        let mut witnesses = BTreeMap::<String, _>::new();
        for resource in resources {
            let replicas = self.api.replicas(&resource).await?;
            let peers = replicas.iter().filter(|one| has_quorum(one)).filter_map(Replica::drbd).flat_map(Drbd::peers);
            witnesses.extend(
                peers.filter(|(_, is_connected)| !is_connected).map(|(peer, _)| (peer.into(), resource.clone())),
            );
        }
        for (node, resource) in witnesses.iter().filter(|(node, _)| !round.witnesses.contains_key(*node)) {
            tracing::warn!(node, resource, "DRBD has lost its connection to a node");
        }
        round.witnesses = witnesses;
        Ok(round.witnesses.keys().cloned().collect())
    }
}

#[async_trait]
impl Fence for Quorum {
    async fn suspects(&self) -> Result<BTreeSet<NodeId>> {
        let offline = self.api.satellites().await?.into_iter().filter(|node| !node.is_online()).map(|node| node.name);
        offline.chain(self.missed_by_drbd().await?).map(|name| name.parse()).collect()
    }

    async fn standing(&self, id: &VolumeId, node: &NodeId) -> Result<Standing> {
        let address = Address::of(id)?;
        let (definition, _) = self.api.volume(&address).await?;
        Ok(standing(&definition, &self.api.replicas(&address.resource).await?, node.as_str()))
    }

    /// DRBD has done the cutting off, or nothing here can.
    async fn cut_off(&self, id: &VolumeId, node: &NodeId) -> Result<()> {
        match self.standing(id, node).await? {
            Standing::Lost(_) => Ok(()),
            Standing::Present(evidence) | Standing::NoQuorum(evidence) | Standing::Unprovable(evidence) => {
                Err(Error::NotFenced { id: id.clone(), node: node.to_string(), evidence }.into())
            }
        }
    }
}

/// It could become primary, or has done so.
fn has_quorum(replica: &Replica) -> bool {
    let Some(drbd) = replica.drbd() else { return false };
    drbd.may_promote == Some(true) || replica.is_in_use() && drbd.promotion_score.is_some_and(|score| score > 0)
}

pub fn standing(definition: &Definition, replicas: &[Replica], node: &str) -> Standing {
    let link = |replica: &Replica| Some(replica.drbd()?.peers().find(|(peer, _)| peer.eq_ignore_ascii_case(node))?.1);
    let others = || replicas.iter().filter(|replica| !replica.is_on(node));
    if let Some(peer) = others().find(|replica| link(replica) == Some(true)) {
        return Standing::Present(format!("DRBD on {} is still connected to it", peer.node_name));
    }
    // Under any smaller number, both sides of a partition could have quorum.
    let quorum = definition.property(property::QUORUM).unwrap_or("off");
    if !["majority", "all"].iter().any(|safe| quorum.eq_ignore_ascii_case(safe)) {
        return Standing::Unprovable(format!(
            "its DRBD quorum is {quorum}, so a node that is cut off goes on writing; give it two replicas and a third \
             node, or three replicas"
        ));
    }
    let is_member = replicas.iter().any(|replica| replica.is_on(node) && !replica.flags.is_deleted());
    let Some(heir) = others().find(|replica| has_quorum(replica)) else {
        return Standing::NoQuorum("no other node has both quorum and up-to-date data".into());
    };
    if !is_member {
        return Standing::Lost("LINSTOR has no resource for it there".into());
    }
    // Whoever does not deny it may still be connected to the node. Those with no disk vote only in a tie.
    let share = |is_diskless: bool| {
        let voters = || replicas.iter().filter(|one| !one.flags.is_deleted() && one.is_diskless() == is_diskless);
        (voters().filter(|voter| link(voter).is_none()).count() * 2).cmp(&voters().count())
    };
    match (share(false), share(true)) {
        (Ordering::Greater, _) | (Ordering::Equal, Ordering::Greater) => {
            Standing::Unprovable("it may have quorum with the nodes whose satellites do not report".into())
        }
        _ => Standing::Lost(format!("DRBD on {} has quorum and has lost its connection to it", heir.node_name)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Node `a` is the one in doubt. A replica with no word on its link to `a` has its satellite offline.
    fn standing_of_a(replicas: &[(&str, &[&str], Option<bool>)]) -> Standing {
        let replica = |(node, flags, is_connected): &(&str, &[&str], Option<bool>)| {
            let drbd =
                json!({ "may_promote": true, "connections": { "a": { "connected": is_connected == &Some(true) } } });
            let (state, layer) = (is_connected.map(|_| json!({})), json!({ "type": "DRBD", "drbd": drbd }));
            json!({ "name": "data", "node_name": node, "flags": flags, "state": state, "layer_object": layer })
        };
        let definition = serde_json::from_value(json!({ "name": "data", "props": { property::QUORUM: "majority" } }));
        let replicas: Vec<_> = serde_json::from_value(replicas.iter().map(replica).collect::<Value>()).unwrap();
        standing(&definition.unwrap(), &replicas, "a")
    }

    #[test]
    fn a_node_is_lost_only_if_those_that_may_still_reach_it_could_not_give_it_quorum() {
        let (a, b) = (("a", &[][..], None), ("b", &[][..], Some(false)));
        for third in [&[][..], &["DISKLESS"]] {
            assert!(matches!(standing_of_a(&[a, b, ("c", third, Some(false))]), Standing::Lost(_)));
            assert!(matches!(standing_of_a(&[a, b, ("c", third, Some(true))]), Standing::Present(_)));
            assert!(matches!(standing_of_a(&[a, b, ("c", third, None)]), Standing::Unprovable(_)));
        }
        let two_of_five_dead = [a, b, ("c", &[], Some(false)), ("d", &[], Some(false)), ("e", &[], None)];
        assert!(matches!(standing_of_a(&two_of_five_dead), Standing::Lost(_)));
    }
}
