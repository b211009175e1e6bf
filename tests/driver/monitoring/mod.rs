//! Metrics, health endpoints, JSON logs, and the alerts and the dashboard that are built on them.

mod backends;
mod contract;
mod logs;
mod pools;
pub mod scrape;

use std::collections::BTreeSet;

use scrape::{Scrape, watched};

use crate::harness::*;
use crate::hcloud::cloud::{Cloud, FIRST};
use crate::linstor::cluster::Cluster;
use crate::peers::cluster::{node, on};

/// Each series that any backend has, as `name{label,label}`. It replaces the sandbox's `/dev`, so call it last.
pub fn all_metric_names(sandbox: &Sandbox) -> Result<BTreeSet<String>> {
    Ok(scrape_each_backend(sandbox)?.iter().flat_map(Scrape::shapes).collect())
}

/// From drivers that have done enough to have all their metrics.
fn scrape_each_backend(sandbox: &Sandbox) -> Result<[Scrape; 3]> {
    let settings = Repository::folder(sandbox)?.on(node(sandbox, 0)?).flags(["--backup-schedule", "2s"]);
    let extra = format!("--extra-pool=fast={}", sandbox.disk("fast", "ext4", 64 * MIB)?.path().display());
    let (local, local_port) = watched(sandbox, settings.flags([extra]))?;
    let _peers = [node(sandbox, 1)?.start()?, node(sandbox, 2)?.start()?];
    local.create_with(on("node-a", "measured").parameter("type", "image"))?;

    let cluster = Cluster::start(sandbox)?;
    let (linstor, linstor_port) = watched(sandbox, cluster.settings("n1"))?;
    linstor.list()?;

    let cloud = Cloud::start(sandbox)?;
    let (_hcloud, hcloud_port) = watched(sandbox, cloud.settings(FIRST)?)?;

    let late = ["stowage_volume_used_bytes", "stowage_peer_up", "stowage_backup_last_good_timestamp_seconds"];
    let local = local_port.scrape_until(|scrape| late.iter().all(|name| scrape.has(name)));
    Ok([local?, linstor_port.scrape()?, hcloud_port.scrape()?])
}
