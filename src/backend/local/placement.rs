//! Choosing the node for a new volume or snapshot.
//!
//! Two controllers that make one volume at once might choose differently, and one would then be refused. So each
//! proposes its choice to the name's arbiter, a node picked by hashing, and follows the first proposal that the arbiter
//! heard.

use std::collections::BTreeSet;

use super::locating::{find_holder, is_gone, locate, moved};
use super::naming::Naming;
use crate::peers::protocol::{Capacity, Create, CreateFrom, CreateSnapshot, Propose, Request};
use crate::peers::stream::Offered;
use crate::peers::{Cluster, Member, Survey};
use crate::pool::{EntryKind, Key, MoveError};
use crate::volume::{
    BackupId, ContentSource, Error, ErrorKind, Name, NodeLabel, Placement, PoolName, Result, Size, Snapshot,
    SnapshotSpec, Topology, Volume, VolumeSpec, digest,
};

pub async fn create_volume(cluster: &Cluster, spec: VolumeSpec) -> Result<Volume> {
    let key = Key::new(EntryKind::Volumes, &spec.name);
    // Any node can read a backup.
    if let Some(source) = spec.origin.as_ref().filter(|origin| BackupId::in_origin(Some(origin)).is_none()) {
        return create_copy(cluster, &key, &spec, source).await;
    }
    let allowed: BTreeSet<_> = spec.placement.requisite.iter().filter_map(Topology::node).collect();
    let Some(only) = allowed.first().filter(|_| allowed.len() == 1) else {
        return create_on_best(cluster, &key, &spec).await;
    };
    match create_on(cluster, only, (&spec.name, &key), "topology", Create(spec.clone())).await {
        Err(Error::NotAPeer(_)) => Err(no_such_place(cluster).await),
        outcome => outcome,
    }
}

/// A copy is made where its source lies, unless the request names another node or that one takes no volumes.
async fn create_copy(cluster: &Cluster, key: &Key, spec: &VolumeSpec, source: &ContentSource) -> Result<Volume> {
    let ((source_key, owner), placement) = (locate(source)?, &spec.placement);
    let mut naming = Naming { cluster, name: &spec.name, key, survey: cluster.survey(key).await };
    // A copy that exists needs its source no longer.
    if let Some(holder) = naming.find(|node| placement.allows(node), "source")? {
        return cluster.ask(&holder, Create(spec.clone())).await;
    }
    let (holder, survey) = match find_holder(cluster, &source_key, &owner).await {
        Err(error) if is_gone(cluster, &owner, &error).await => return Err(source.clone().missing()),
        found => found?,
    };
    if holder != owner && matches!(source, ContentSource::Volume(_)) {
        return Err(moved(&source_key, &owner, holder));
    }
    let can_send = survey.standing(&holder).is_ok();
    let is_open = |node: &NodeLabel| match *node == holder {
        true => !can_send || survey.takes_copies(node),
        false => can_send && survey.takes_copies(node),
    };
    let free = survey.present.iter().map(|(node, present)| (node.clone(), present.status.free)).collect();
    let ranked = rank(&key.to_string(), free, placement, spec.size.required().unwrap_or_default());
    // An earlier call may be at work on a node that is on record.
    let named = naming.on_record().cloned().chain(placement.preferred.iter().filter_map(Topology::node));
    let (mut tried, mut refusal) = (BTreeSet::new(), None);
    let choices = named.chain([holder.clone()]).chain(ranked);
    let choices: Vec<_> =
        choices.filter(|node| placement.allows(node) && is_open(node) && tried.insert(node.clone())).collect();
    for node in choices {
        let outcome = if node == holder {
            create_on(cluster, &node, (&spec.name, key), "source", Create(spec.clone())).await
        } else {
            let pickup = cluster.offer(&holder, Offered::Copy(source.clone())).await?;
            create_on(cluster, &node, (&spec.name, key), "source", CreateFrom(spec.clone(), pickup)).await
        };
        match outcome {
            Err(error) if error.kind() == ErrorKind::Exhausted => refusal = refusal.or(Some(error)),
            outcome => return outcome,
        }
    }
    Err(if let Some(refusal) = refusal { refusal } else { why_no_place(cluster, survey, placement, holder).await })
}

async fn why_no_place(cluster: &Cluster, mut survey: Survey, placement: &Placement, holder: NodeLabel) -> Error {
    let silent = survey.absent().find(|node| placement.allows(node)).cloned();
    match (silent, survey.present.keys().find(|node| placement.allows(node))) {
        (Some(node), _) => survey.why_absent(&node),
        (None, Some(node)) if survey.standing(node).is_ok_and(|it| it.is_evacuating) => {
            MoveError::Evacuating(node.clone()).into()
        }
        (None, Some(_)) => Error::SourceElsewhere(holder),
        (None, None) => no_such_place(cluster).await,
    }
}

pub async fn create_snapshot(cluster: &Cluster, spec: SnapshotSpec) -> Result<Snapshot> {
    let (owner, key) =
        (locate(&ContentSource::Volume(spec.source.clone()))?.1, Key::new(EntryKind::Snapshots, &spec.name));
    match create_on(cluster, &owner, (&spec.name, &key), "source", CreateSnapshot(spec.clone())).await {
        Err(error) if is_gone(cluster, &owner, &error).await => Err(Error::NoVolume(spec.source)),
        outcome => outcome,
    }
}

/// With one node possible, a repeat can make no second entry. So this needs no other node, and asks them only to
/// notice a different request for the same name.
async fn create_on<R: Request>(
    cluster: &Cluster,
    node: &NodeLabel,
    (name, key): (&Name, &Key),
    difference: &'static str,
    request: R,
) -> Result<R::Reply> {
    let mut naming = Naming { cluster, name, key, survey: cluster.survey_with(node, key).await? };
    match (naming.find(|holder| holder == node, difference)?, naming.survey.present.get(node)) {
        (None, Some(present)) => naming.make(&present.pool, None, request).await,
        _ => cluster.ask(node, request).await,
    }
}

async fn create_on_best(cluster: &Cluster, key: &Key, spec: &VolumeSpec) -> Result<Volume> {
    let (placement, request) = (&spec.placement, Create(spec.clone()));
    let mut naming = Naming { cluster, name: &spec.name, key, survey: cluster.survey(key).await };
    // Any number of nodes may be missing from such a list.
    let is_unread = |error: &Error| matches!(error, Error::BadPeerFile { .. } | Error::NoPeers);
    if let Some(position) = naming.survey.discovery_failures.iter().position(is_unread) {
        return Err(naming.survey.discovery_failures.swap_remove(position));
    }
    if let Some(holder) = naming.find(|node| placement.allows(node), "topology")? {
        return cluster.ask(&holder, request).await;
    }
    let listed: BTreeSet<_> = cluster.members().await.0.iter().filter_map(Member::node).collect();
    let survey = &mut naming.survey;
    let is_open =
        |node: &NodeLabel| placement.allows(node) && listed.contains(node) && !survey.forgotten.contains(node);
    let open = survey.present.iter().filter(|(node, _)| is_open(node));
    let free: Vec<_> = open.map(|(node, present)| (node.clone(), present.status.free)).collect();

    let arbiter = free.iter().map(|(node, _)| node).max_by_key(|node| digest(&format!("arbiter {key} {node}")));
    let Some(arbiter) = arbiter.cloned() else {
        let allowed = survey.absent().find(|node| placement.allows(node)).cloned();
        let cause = allowed.map(|node| survey.why_absent(&node));
        let cause = cause.or_else(|| survey.has_unnamed().then(|| survey.any_failure()).flatten());
        return Err(if let Some(cause) = cause { cause } else { no_such_place(cluster).await });
    };
    naming.check_none_is_hidden(placement)?;

    let free = room_in_named_pool(cluster, spec, free).await?;
    let mut candidates = rank(&key.to_string(), free, placement, spec.size.required().unwrap_or_default());
    // An earlier call may be at work there.
    candidates.sort_by_key(|node| !naming.on_record().any(|recorded| recorded == node));
    let (mut ruled_out, mut refusal) = (None, Error::Busy(format!("{:?}", spec.name)));
    // Each round rules out one node: a candidate, or one that another request left on record.
    for _ in 0..=2 * candidates.len() {
        let Some(choice) = candidates.first() else { break };
        let proposal = Propose { key: key.clone(), node: choice.clone(), replacing: ruled_out };
        let agreed = cluster.ask(&arbiter, proposal).await?;
        if let Some(present) = naming.survey.present.get(&agreed).filter(|_| candidates.contains(&agreed)) {
            match naming.make(&present.pool, Some(placement), request.clone()).await {
                Err(error) if error.kind() == ErrorKind::Exhausted => refusal = error,
                outcome => return outcome,
            }
        }
        candidates.retain(|node| *node != agreed);
        ruled_out = Some(agreed);
    }
    Err(refusal)
}

/// A survey tells only of the default pools. Nodes that lack the pool which the request names are left out, unless all
/// do: one of them then says why.
async fn room_in_named_pool(
    cluster: &Cluster,
    spec: &VolumeSpec,
    nodes: Vec<(NodeLabel, Size)>,
) -> Result<Vec<(NodeLabel, Size)>> {
    if PoolName::take_from(&mut spec.requirements.parameters.clone())?.is_none_or(|pool| pool.is_default()) {
        return Ok(nodes);
    }
    let rooms = cluster.ask_listed(Capacity(spec.requirements.clone(), None)).await.given;
    let room = |node: &NodeLabel| Some((node.clone(), rooms.get(node)?.available)).filter(|(_, room)| room.0 > 0);
    let with_room: Vec<_> = nodes.iter().filter_map(|(node, _)| room(node)).collect();
    Ok(if with_room.is_empty() { nodes } else { with_room })
}

async fn no_such_place(cluster: &Cluster) -> Error {
    let names: Vec<_> = cluster.members().await.0.iter().filter_map(Member::node).map(|it| it.to_string()).collect();
    Error::NoSuchPlace(names.join(", "))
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
