//! Whether the other nodes answer, and have the pools that they are known by.

use std::time::Duration;

use super::PoolMembers;
use crate::doctor::{Check, Finding, shell_word, skip_all};
use crate::volume::{Members, NodeInfo};

const PEERS: Check = Check("peers.answer");
const POOLS: Check = Check("peers.pools");
const FORGOTTEN: Check = Check("peers.forgotten");

const TIMEOUT: Duration = Duration::from_secs(20);

pub fn without_peers() -> Vec<Finding> {
    skip_all(&[PEERS, POOLS, FORGOTTEN], "this process has no peers; in a cluster, run this where the controller runs")
}

impl PoolMembers {
    pub async fn examine(&self) -> Vec<Finding> {
        // Asking for the nodes would make a pool that is not there yet.
        if self.cluster.is_none() && self.pool.known_id().is_none() {
            return without_peers();
        }
        match (tokio::time::timeout(TIMEOUT, self.list()).await, &self.cluster) {
            (Ok(Ok(nodes)), Some(cluster)) => {
                let pools = match cluster.keeps_catalogs {
                    true => POOLS.ok_unless(problems(POOLS, &nodes, true), "each node that answers has its pool"),
                    false => vec![POOLS.skipped("all nodes use one pool")],
                };
                let summary = format!("nodes, all answering: {}", nodes.iter().filter(|node| node.answers).count());
                let answers = PEERS.ok_unless(problems(PEERS, &nodes, false), summary);
                [answers, pools, FORGOTTEN.ok_unless(forgotten(&nodes), "no node that was forgotten answers")].concat()
            }
            // It may be this very node that was forgotten.
            (Ok(Ok(nodes)), None) => {
                Some(forgotten(&nodes)).filter(|found| !found.is_empty()).unwrap_or_else(without_peers)
            }
            (Ok(Err(_)), _) => without_peers(),
            (Err(_), _) => vec![PEERS.cannot_tell("listing the nodes takes too long; check DNS, and this node's pool")],
        }
    }
}

fn problems(check: Check, nodes: &[NodeInfo], of_answering: bool) -> impl Iterator<Item = Finding> {
    nodes.iter().filter(move |node| node.answers == of_answering).filter_map(move |node| {
        let finding = check.failed_with(node.problem.as_ref()?, "check the list of peers, and that each node runs");
        Some(Finding { subject: node.name.as_ref().map(ToString::to_string), ..finding })
    })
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
