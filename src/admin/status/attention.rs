//! What an operator should do something about, as far as the lists show it. Scripts depend on the ids.

use std::collections::{BTreeMap, BTreeSet};

use crate::admin::{References, VolumeInfo};
use crate::doctor::{Check, Finding, shell_word};
use crate::pool::NEARLY_FULL;
use crate::volume::{NodeInfo, PoolUsage, Reference, Size, VolumeType};

pub const INCOMPLETE: Check = Check("status.incomplete");
const NODE_DOWN: Check = Check("node.down");
const NODE_POOL: Check = Check("node.pool");
const POOL_FULL: Check = Check("pool.full");
const ABNORMAL: Check = Check("volume.abnormal");
const TWIN: Check = Check("volume.twin");
const UNUSED: Check = Check("volume.unreferenced");
const REFERENCED_TWICE: Check = Check("volume.referenced_twice");

pub fn nodes(nodes: &[NodeInfo]) -> impl Iterator<Item = Finding> {
    nodes.iter().filter_map(|node| {
        let check = if node.answers { NODE_POOL } else { NODE_DOWN };
        let finding = check.failed_with(node.problem.as_ref()?, "run `stowage doctor`");
        Some(Finding { subject: node.name.as_ref().map(ToString::to_string), ..finding })
    })
}

/// A node's own problem explains the gap that it leaves. With an audit, each claim on that node is named as well.
pub fn gaps(gaps: &[String], nodes: &[NodeInfo], is_audited: bool) -> Vec<Finding> {
    if nodes.iter().filter(|node| node.problem.is_some()).count() < gaps.len() {
        return gaps.iter().map(|gap| INCOMPLETE.cannot_tell(gap)).collect();
    }
    let fix = "put that right; until then name volumes by their ids, which `--output json` gives";
    let unlisted = INCOMPLETE.warning("the volumes of a node that is down or has no pool are not listed", fix);
    Vec::from_iter((!gaps.is_empty() && !is_audited).then_some(unlisted))
}

pub fn pools(pools: &[PoolUsage]) -> impl Iterator<Item = Finding> {
    pools.iter().filter(|pool| pool.grantable_bytes.unwrap_or(pool.free_bytes) == Size(0)).map(|pool| {
        let place = pool.node.as_ref().map(|node| format!(" on node {node}")).unwrap_or_default();
        let (name, fix) = (&pool.name, "grow it, or delete or move volumes and snapshots");
        let finding = match &pool.problem {
            Some(problem) => NODE_POOL.failed_with(format!("pool {name}{place}: {problem}"), "run `stowage doctor`"),
            None if pool.free_bytes < NEARLY_FULL => {
                POOL_FULL.failure(format!("pool {name}{place} is full, so writes may fail"), fix)
            }
            None => POOL_FULL.warning(format!("pool {name}{place} has no room for more volumes"), fix),
        };
        finding.about(name)
    })
}

/// `references` is `None` where none can be seen.
pub fn volumes(volumes: &[VolumeInfo], references: Option<&References>, moving: &BTreeSet<String>) -> Vec<Finding> {
    let settled = || volumes.iter().filter(|it| it.name.as_ref().is_none_or(|name| !moving.contains(name)));
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    settled()
        .filter(|it| it.kind != Some(VolumeType::Disk))
        .for_each(|it| by_name.entry(&it.name).or_default().push(it));
    let mut findings = Vec::new();
    for volume in settled() {
        let holders = references.map(|all| all.to(volume.id.as_str()));
        let namesakes = by_name.get(&volume.name).into_iter().flatten().filter(|_| volume.name.is_some());
        let namesake = namesakes.copied().find(|other| other.id != volume.id && !other.superseded);
        let of_use = match (holders, namesake) {
            _ if volume.superseded => Some(twin(volume, "is an old copy, which a restored backup has replaced")),
            (None | Some([]), Some(other)) => Some(twin(volume, &format!("has the name of volume {}", other.id))),
            (Some([]), None) if volume.displaced => {
                let claim = volume.claim.as_deref().unwrap_or_default();
                Some(twin(volume, &format!("was made for {claim}, which has another volume now")))
            }
            (Some(holders), _) => misreferenced(volume, holders),
            (None, None) => None,
        };
        let abnormal = volume.problem.as_ref().filter(|_| !volume.superseded).map(|problem| {
            ABNORMAL.failed_with(format!("volume {}: {problem}", volume.label()), "run `stowage doctor`")
        });
        findings.extend(abnormal.into_iter().chain(of_use).map(|finding| finding.about(&volume.id)));
    }
    findings
}

fn twin(volume: &VolumeInfo, problem: &str) -> Finding {
    let id = shell_word(volume.id.as_str());
    let fix = format!("see what it holds with `stowage volume export {id}`, then run `stowage volume delete {id}`");
    TWIN.warning(format!("volume {} {problem}", volume.id), fix)
}

fn misreferenced(volume: &VolumeInfo, holders: &[Reference]) -> Option<Finding> {
    let (label, id) = (volume.label(), shell_word(volume.id.as_str()));
    Some(match holders {
        [] if volume.kind == Some(VolumeType::Disk) => UNUSED.warning(
            format!("nothing in this cluster refers to volume {label}"),
            format!("if no other cluster or machine needs it, run `stowage volume delete {id}`"),
        ),
        [] => UNUSED.warning(
            format!("nothing refers to volume {label}"),
            format!(
                "put it to use with `stowage adopt {id} --claim NAMESPACE/NAME`, or run `stowage volume delete {id}`"
            ),
        ),
        [Reference { known_as: None, holder, removal, .. }] => UNUSED.warning(
            format!("volume {label} has no claim, and only {holder} keeps it"),
            format!("bind a claim to that, or run `{removal}` and `stowage volume delete {id}`"),
        ),
        // A folder that stowage did not make has no name, and is never deleted.
        [one, other, ..] if volume.name.is_some() => REFERENCED_TWICE.warning(
            format!("{} and {} are the same data, and deleting one may destroy it", one.holder, other.holder),
            "give one of them a clone, and remove it with `nomad volume deregister` or the reclaim policy Retain",
        ),
        _ => return None,
    })
}
