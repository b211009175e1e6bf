//! Whether the other nodes answer, and have the pools that they are known by.

use std::time::Duration;

use super::finding::{shell_word, skip_all};
use super::{Check, Finding};
use crate::admin::{Admin, NodeInfo};

const PEERS: Check = Check("peers.answer");
const POOLS: Check = Check("peers.pools");
const FORGOTTEN: Check = Check("peers.forgotten");

const PATIENCE: Duration = Duration::from_secs(20);

pub async fn check(admin: &Admin) -> Vec<Finding> {
    let alone = || {
        skip_all(
            &[PEERS, POOLS, FORGOTTEN],
            "this process has no peers; in a cluster, run this where the controller runs",
        )
    };
    // Asking for the nodes would make a pool that is not there yet.
    let is_open = admin.pool.as_ref().is_some_and(|pool| pool.known_id().is_some());
    if admin.cluster.is_none() && !is_open {
        return alone();
    }
    let has_roster = |nodes: &[NodeInfo]| {
        let others = nodes.iter().filter(|node| node.answers || !node.forgotten).count() > 1;
        admin.cluster.is_some() && (others || admin.info.serves_controller)
    };
    match tokio::time::timeout(PATIENCE, admin.list_nodes()).await {
        Ok(Ok(nodes)) if has_roster(&nodes) => {
            let pools = match admin.cluster.as_ref().is_some_and(|cluster| cluster.keeps_catalogs()) {
                true => POOLS.ok_unless(problems(POOLS, &nodes, true), "each node that answers has its pool"),
                false => vec![POOLS.skipped("all nodes use one pool")],
            };
            [answers(&nodes), pools, FORGOTTEN.ok_unless(forgotten(&nodes), "no node that was forgotten answers")]
                .concat()
        }
        // It may be this very node that was forgotten.
        Ok(Ok(nodes)) => Some(forgotten(&nodes)).filter(|found| !found.is_empty()).unwrap_or_else(alone),
        Ok(Err(_)) if admin.cluster.is_none() => alone(),
        Ok(Err(error)) => vec![PEERS.cannot_tell(error)],
        Err(_) => vec![PEERS.cannot_tell("listing the nodes takes too long; check DNS, and this node's pool")],
    }
}

fn problems(check: Check, nodes: &[NodeInfo], of_answering: bool) -> impl Iterator<Item = Finding> {
    nodes.iter().filter(move |node| node.answers == of_answering).filter_map(
        move |NodeInfo { name, problem, .. }| {
            let finding = check.failed_with(problem.as_ref()?, "check the list of peers, and that each node runs");
            Some(Finding { subject: name.as_ref().map(ToString::to_string), ..finding })
        },
    )
}

fn answers(nodes: &[NodeInfo]) -> Vec<Finding> {
    let findings = problems(PEERS, nodes, false);
    PEERS.ok_unless(findings, format!("nodes, all answering: {}", nodes.iter().filter(|node| node.answers).count()))
}

fn forgotten(nodes: &[NodeInfo]) -> Vec<Finding> {
    let returned = nodes.iter().filter(|node| node.forgotten && node.answers).filter_map(|node| node.name.as_ref());
    let findings = returned.map(|node| {
        let undo = format!("stowage node forget {} --undo", shell_word(node.as_str()));
        let fix = format!("take it out of any --forget-nodes and run `{undo}`, or stop it");
        FORGOTTEN.failure(format!("node {node} has been declared gone for good, but is up"), fix).about(node)
    });
    findings.collect()
}
