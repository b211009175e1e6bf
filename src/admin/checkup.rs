//! Has every node examine itself, for a doctor that runs at a controller.

use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use futures_util::stream;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::timeout;

use super::Admin;
use crate::doctor::{Check, Checks, Finding};
use crate::peers::{Answers, Link};
use crate::volume::{NodeLabel, Result};

const CHECKUP: Check = Check("peers.checkup");

/// Longer than a node's own limits add up to.
const TIMEOUT: Duration = Duration::from_secs(45);

#[async_trait]
pub trait Examiner: Checks {
    /// The checks of this node and of its kubelet, without those of the whole cluster.
    async fn for_controller(&self, order: CheckupOrder) -> Vec<Finding>;
}

/// This crosses the peer port, under the same rule as [`crate::peers::protocol`].
#[derive(Serialize, Deserialize)]
pub struct CheckupOrder {
    /// The id of the backup repository that the controller has opened.
    pub repository: Option<String>,
}

impl Admin {
    /// This process's own node is left out.
    pub(super) async fn check_nodes(&self) -> Result<Vec<Finding>> {
        let Some(cluster) = &self.backend.cluster else { return Ok(Vec::new()) };
        let (Answers { given, failures }, repository) = tokio::join!(cluster.answering(), self.backups.repository_id());
        // The node reads this as `transfer::Relayed`.
        let request = &serde_json::to_vec(&json!({ "checkup": CheckupOrder { repository } }))?;
        let own = self.info.node.as_ref().map(|id| id.label());
        let others = given.into_iter().filter(|(node, _)| Some(node) != own.as_ref());
        let asked = others.filter_map(|(node, link)| Some((node, link?))).map(|(node, link)| async move {
            let findings = ask(&link, &node, request).await;
            findings.into_iter().map(move |finding| Finding { node: Some(node.to_string()), ..finding })
        });
        // A backend that keeps a record of its nodes has reported the silent ones itself.
        let silent = failures.iter().filter(|_| self.backend.members.is_none());
        let silent = silent.map(|error| CHECKUP.failed_with(error, "check that stowage runs on each node"));
        let silent = silent.map(|finding| Finding { driver: Some(self.info.driver.clone()), ..finding });
        Ok(silent.collect::<Vec<_>>().into_iter().chain(join_all(asked).await.into_iter().flatten()).collect())
    }
}

async fn ask(link: &Link, node: &NodeLabel, request: &[u8]) -> Vec<Finding> {
    let asking = async {
        let reply = link.relay(Some(node), request.into(), stream::empty(), None).await?;
        Result::<Vec<Finding>>::Ok(serde_json::from_str(reply.get())?)
    };
    let finding = match timeout(TIMEOUT, asking).await {
        Ok(Ok(findings)) => return findings,
        Ok(Err(error)) => CHECKUP.warning(
            format!("the node was not checked: {error}"),
            "if it runs an earlier release, upgrade it; or else run doctor on that node",
        ),
        Err(_) => CHECKUP.failure(
            format!("the node's checks gave no answer within {} s", TIMEOUT.as_secs()),
            "run doctor on that node, and see its log",
        ),
    };
    vec![finding.about(node)]
}
