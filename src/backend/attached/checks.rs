//! Whether LINSTOR or Hetzner answers, and accepts the driver's credentials.
//!
//! A health probe overlooks an outage, which a restart would not cure. So these checks make a request of their own.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use crate::backend::BackendKind;
use crate::doctor::{Check, Checks, Finding};
use crate::node::Node;
use crate::volume::{Condition, ControllerBackend, ErrorKind, Page, Result, Volume};
use crate::{peers, pool};

const ACCESS: Check = Check("backend.access");
const VOLUMES: Check = Check("backend.volumes");

const TIMEOUT: Duration = Duration::from_secs(20);

pub struct ApiChecks {
    pub kind: BackendKind,
    pub api_variable: &'static str,
    pub controller: Option<Arc<dyn ControllerBackend>>,
    pub node: Option<Arc<Node>>,
}

#[async_trait]
impl Checks for ApiChecks {
    async fn run(&self) -> Vec<Finding> {
        [pool::checks::Examiner::new(None).run(None).await, peers::without_peers(), self.access().await].concat()
    }
}

impl ApiChecks {
    async fn access(&self) -> Vec<Finding> {
        let Self { kind, api_variable, .. } = self;
        if self.controller.is_none() && !kind.features().node_needs_api {
            return vec![ACCESS.skipped("this node needs no credentials; run this where the controller runs")];
        }
        let fix = format!("check that {kind} is up, that the driver's network reaches it, and any {api_variable}");
        vec![match tokio::time::timeout(TIMEOUT, self.ask()).await {
            Ok(Ok(volumes)) => {
                return [vec![ACCESS.ok(format!("{kind} answers, and lets the driver read"))], volumes].concat();
            }
            Ok(Err(error)) if error.kind() == ErrorKind::Unreachable => {
                Finding { fix: Some(fix), ..ACCESS.failed_with(error, "") }
            }
            Ok(Err(error)) => ACCESS.failed_with(error, &fix),
            Err(_) => ACCESS.failure(format!("{kind} gave no answer within {} s", TIMEOUT.as_secs()), fix),
        }]
    }

    async fn ask(&self) -> Result<Vec<Finding>> {
        // LINSTOR must know the node by the name that the driver has for it.
        if let Some(node) = &self.node {
            node.topology().await?;
        }
        let Some(controller) = &self.controller else { return Ok(Vec::new()) };
        Ok(conditions(&controller.list(Page::default()).await?.items))
    }
}

/// These are only warnings, since a replica that is catching up, or a volume being made, needs no operator.
fn conditions(volumes: &[Volume]) -> Vec<Finding> {
    let findings = volumes.iter().filter_map(|Volume { id, condition, .. }| {
        let Condition::Abnormal(problem) = condition else { return None };
        let fix =
            "if it lasts, see the backend's own account: `linstor resource list --faulty`, or `hcloud volume list`";
        Some(VOLUMES.warning(format!("volume {id}: {problem}"), fix).about(id))
    });
    VOLUMES.ok_unless(findings, format!("volumes, all healthy: {}", volumes.len()))
}
