//! Whether LINSTOR or Hetzner answers, and accepts the driver's credentials.
//!
//! A health probe overlooks an outage, which a restart would not cure. So these checks make a request of their own.

use std::time::Duration;

use super::{Check, Finding, Needs};
use crate::admin::Admin;
use crate::volume::{Condition, ErrorKind, Page, Result, Volume};

const ACCESS: Check = Check("backend.access");
const VOLUMES: Check = Check("backend.volumes");

const PATIENCE: Duration = Duration::from_secs(20);

pub async fn check(admin: &Admin) -> Vec<Finding> {
    let (backend, needs) = (&admin.info.backend, Needs::of(&admin.info.backend));
    if needs.pool {
        return Vec::new();
    }
    if admin.volumes.is_none() && !needs.drbd {
        return vec![ACCESS.skipped("this node needs no credentials; run this where the controller runs")];
    }
    let setting = if needs.drbd { "LS_CONTROLLERS" } else { "HCLOUD_ENDPOINT" };
    let fix = format!("check that {backend} is up, that the driver's network reaches it, and any {setting}");
    vec![match tokio::time::timeout(PATIENCE, ask(admin)).await {
        Ok(Ok(volumes)) => {
            return [vec![ACCESS.ok(format!("{backend} answers, and lets the driver read"))], volumes].concat();
        }
        Ok(Err(error)) if error.kind() == ErrorKind::Unreachable => {
            Finding { fix: Some(fix), ..ACCESS.failed_with(error, "") }
        }
        Ok(Err(error)) => ACCESS.failed_with(error, &fix),
        Err(_) => ACCESS.failure(format!("{backend} gave no answer within {} s", PATIENCE.as_secs()), fix),
    }]
}

async fn ask(admin: &Admin) -> Result<Vec<Finding>> {
    // LINSTOR must know the node by the name that the driver has for it.
    if let Some(node) = &admin.node {
        node.topology().await?;
    }
    let Some(volumes) = &admin.volumes else { return Ok(Vec::new()) };
    Ok(conditions(&volumes.list(Page::default()).await?.items))
}

/// Only a warning: a replica that is catching up, or a volume that is being made, needs nobody.
fn conditions(volumes: &[Volume]) -> Vec<Finding> {
    let findings = volumes.iter().filter_map(|Volume { id, condition, .. }| {
        let Condition::Abnormal(problem) = condition else { return None };
        let fix =
            "if it lasts, see the backend's own account: `linstor resource list --faulty`, or `hcloud volume list`";
        Some(VOLUMES.warning(format!("volume {id}: {problem}"), fix).about(id))
    });
    VOLUMES.ok_unless(findings, format!("volumes, all healthy: {}", volumes.len()))
}
