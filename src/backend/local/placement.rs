//! Choosing the node for a new volume, so that one name never gives two volumes.
//!
//! A survey of the allowed nodes finds a volume that exists. For one that does not yet, two controllers might choose
//! differently, so each proposes its choice to the name's arbiter, a node picked by hashing, and follows the first
//! proposal that the arbiter heard. Nothing is locked, so a controller that dies holds up no retry.

use std::collections::BTreeSet;

use super::router::{snapshot_owner, volume_owner};
use crate::backend::peers::{Answers, Cluster, Member, Request, Standing};
use crate::backend::pool::{Key, Shelf};
use crate::volume::{
    Error, ErrorKind, Name, NodeLabel, Origin, Placement, Result, Size, Snapshot, SnapshotSpec, Topology, Volume,
    VolumeSpec, digest,
};

pub async fn create_volume(cluster: &Cluster, spec: VolumeSpec) -> Result<Volume> {
    let naming = Naming { cluster, name: &spec.name, key: Key::new(Shelf::Volumes, &spec.name).to_string() };
    let allowed: BTreeSet<_> = spec.placement.requisite.iter().filter_map(Topology::node).collect();
    let (only, difference) = match &spec.origin {
        Some(Origin::Volume(id)) => (volume_owner(id)?, "source"),
        Some(Origin::Snapshot(id)) => (snapshot_owner(id)?, "source"),
        None => match allowed.first() {
            Some(node) if allowed.len() == 1 => (node.clone(), "topology"),
            _ => return naming.create_on_best(&spec).await,
        },
    };
    if !spec.placement.allows(&only) {
        return Err(Error::SourceElsewhere(only));
    }
    naming.claim_for(&only, difference).await?;
    match cluster.ask(&only, &Request::Create(spec.clone())).await {
        Err(Error::NotAPeer(_)) if spec.origin.is_none() => Err(Error::NoSuchPlace(names(&cluster.members().await.0))),
        Err(error) if is_gone(cluster, &only, &error).await => Err(spec.origin.map_or(error, Origin::missing)),
        outcome => outcome,
    }
}

/// What lay on a forgotten node no longer exists, and retrying for it would never end.
async fn is_gone(cluster: &Cluster, node: &NodeLabel, error: &Error) -> bool {
    error.kind() == ErrorKind::Unreachable && cluster.forgotten().await.contains(node)
}

pub async fn create_snapshot(cluster: &Cluster, spec: SnapshotSpec) -> Result<Snapshot> {
    let naming = Naming { cluster, name: &spec.name, key: Key::new(Shelf::Snapshots, &spec.name).to_string() };
    let owner = volume_owner(&spec.source)?;
    naming.claim_for(&owner, "source").await?;
    match cluster.ask(&owner, &Request::CreateSnapshot(spec.clone())).await {
        Err(error) if is_gone(cluster, &owner, &error).await => Err(Error::NoVolume(spec.source)),
        outcome => outcome,
    }
}

/// Frees the name of something deleted, so that its next use is placed afresh. A record that stays does expire.
pub async fn release(cluster: &Cluster, key: &Key, node: NodeLabel, nodes_up: Vec<NodeLabel>) {
    let key = key.to_string();
    if let Some(arbiter) = arbiter_among(&key, nodes_up).and_then(|arbiter| cluster.known(&arbiter)) {
        let _ = arbiter.ask_in_passing::<()>(&Request::Withdraw { key, node }).await;
    }
}

struct Naming<'a> {
    cluster: &'a Cluster,
    name: &'a Name,
    key: String,
}

impl Naming<'_> {
    /// With one node possible, a retry can make no twin. The arbiter is told only so that a different request for the
    /// same name is noticed, and is not waited for long.
    async fn claim_for(&self, node: &NodeLabel, difference: &'static str) -> Result<()> {
        let arbiter = arbiter_among(&self.key, self.cluster.nodes_up().await);
        let Some(arbiter) = arbiter.and_then(|node| self.cluster.known(&node)) else { return Ok(()) };

        let Ok(recorded) = arbiter.ask_in_passing::<NodeLabel>(&self.proposal(node, None)).await else { return Ok(()) };
        if recorded != *node {
            if self.is_on(&recorded).await {
                return Err(Error::NameTaken { name: self.name.clone(), difference });
            }
            let _ = arbiter.ask_in_passing::<NodeLabel>(&self.proposal(node, Some(&recorded))).await;
        }
        Ok(())
    }

    async fn create_on_best(&self, spec: &VolumeSpec) -> Result<Volume> {
        let (mut members, mut unlisted) = self.cluster.members_past_and_present().await;
        // Nodes that are up may be missing, and one of them may have the volume.
        let is_unread = |error: &Error| matches!(error, Error::BadPeerFile { .. } | Error::NoPeers);
        if let Some(position) = unlisted.iter().position(is_unread) {
            return Err(unlisted.swap_remove(position));
        }
        let everyone = names(&members);
        members.retain(|member| member.node().is_none_or(|node| spec.placement.allows(&node)));
        let survey = &self.survey();
        let ask = |member: Member| async move { member.ask_briefly::<Standing>(survey).await };
        let Answers { mut given, failures } = self.cluster.gather((members, unlisted), ask).await;
        given.retain(|node, _| spec.placement.allows(node));

        let create = async |node: &NodeLabel| self.cluster.ask::<Volume>(node, &Request::Create(spec.clone())).await;
        if let Some((holder, _)) = given.iter().find(|(_, standing)| standing.has_it) {
            return create(holder).await;
        }
        let listed: BTreeSet<_> = self.cluster.members().await.0.iter().filter_map(Member::node).collect();
        let forgotten = self.cluster.forgotten().await;
        given.retain(|node, _| listed.contains(node) && !forgotten.contains(node));
        let Some(arbiter) = arbiter_among(&self.key, given.keys().cloned()) else {
            return Err(failures.into_iter().next().unwrap_or(Error::NoSuchPlace(everyone)));
        };

        let free = given.iter().map(|(node, standing)| (node.clone(), standing.free)).collect();
        let mut candidates = rank(&self.key, free, &spec.placement, spec.size.required().unwrap_or_default());
        let (mut ruled_out, mut refusal) = (None, Error::Busy(format!("{:?}", self.name)));
        // Each round rules out one node: a candidate, or one that another request left on record.
        for _ in 0..=2 * candidates.len() {
            let Some(choice) = candidates.first() else { break };
            let agreed: NodeLabel = self.cluster.ask(&arbiter, &self.proposal(choice, ruled_out.as_ref())).await?;
            if spec.placement.allows(&agreed) && !forgotten.contains(&agreed) {
                match create(&agreed).await {
                    Err(Error::NotAPeer(_)) => {}
                    Err(error) if error.kind() == ErrorKind::Exhausted => refusal = error,
                    outcome => return outcome,
                }
            } else if self.is_on(&agreed).await {
                return Err(Error::NameTaken { name: self.name.clone(), difference: "topology" });
            }
            candidates.retain(|node| *node != agreed);
            ruled_out = Some(agreed);
        }
        Err(refusal)
    }

    async fn is_on(&self, node: &NodeLabel) -> bool {
        let Some(member) = self.cluster.known(node) else { return false };
        member.ask_in_passing::<Standing>(&self.survey()).await.is_ok_and(|standing| standing.has_it)
    }

    fn survey(&self) -> Request {
        Request::Survey { key: self.key.clone() }
    }

    fn proposal(&self, node: &NodeLabel, replacing: Option<&NodeLabel>) -> Request {
        Request::Propose { key: self.key.clone(), node: node.clone(), replacing: replacing.cloned() }
    }
}

fn arbiter_among(key: &str, nodes: impl IntoIterator<Item = NodeLabel>) -> Option<NodeLabel> {
    nodes.into_iter().max_by_key(|node| digest(&format!("arbiter {key} {node}")))
}

fn names(members: &[Member]) -> String {
    members.iter().filter_map(Member::node).map(|node| node.to_string()).collect::<Vec<_>>().join(", ")
}

/// Nodes with room come first, and of those the preferred ones in their order. The rest draw lots weighted by free
/// space (rendezvous hashing). Always taking the emptiest would pile a burst of still empty volumes on one node.
fn rank(key: &str, mut nodes: Vec<(NodeLabel, Size)>, placement: &Placement, size: Size) -> Vec<NodeLabel> {
    let preferred: Vec<_> = placement.preferred.iter().filter_map(Topology::node).collect();
    nodes.sort_by_cached_key(|(node, free)| {
        let lot = u64::from_str_radix(&digest(&format!("{key} {node}"))[..13], 16).unwrap_or_default();
        let uniform = (lot + 1) as f64 / (1u64 << 52) as f64;
        let distance = uniform.ln().abs() / free.0.max(1) as f64;
        let preference = preferred.iter().position(|wanted| wanted == node).unwrap_or(usize::MAX);
        // The bits of a number that is not negative are in the same order as its value.
        (*free < size, preference, distance.to_bits())
    });
    nodes.into_iter().map(|(node, _)| node).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_node_gets_volumes_in_proportion_to_its_free_space() {
        let node = |name| NodeLabel::parse(name).unwrap();
        let nodes = vec![(node("a"), Size(100)), (node("b"), Size(300)), (node("full"), Size(5))];
        let first = |number: u32| rank(&number.to_string(), nodes.clone(), &Placement::default(), Size(10)).remove(0);
        let chosen: Vec<_> = (0..2000).map(first).collect();

        let on_a = chosen.iter().filter(|chosen| **chosen == node("a")).count();
        assert!((440..560).contains(&on_a), "{on_a} of 2000");
        assert!(!chosen.contains(&node("full")));
    }
}
