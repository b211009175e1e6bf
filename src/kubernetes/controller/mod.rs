//! The jobs of the usual Kubernetes sidecars, done by one elected controller as a CSI client of the driver.
//!
//! No job spawns a task: all of them are one future, so dropping it stops every one at once.
//!
//! `deploy/helm/stowage/templates/rbac.yaml` lists the permissions that the jobs need, and `docs/failover.md` those
//! that failover adds.

mod attach;
mod cache;
mod capability;
mod capacity;
mod class;
mod context;
mod copies;
mod defaults;
mod departures;
mod drain;
mod driver;
mod error;
mod events;
mod expand;
mod failover;
mod holds;
mod lease;
mod manifest;
mod metadata;
mod orchestrator;
mod parking;
mod pods;
mod provision;
mod quantity;
mod queue;
mod reclaim;
mod records;
mod resource;
mod secrets;
mod settings;
mod snapshots;
mod status;
mod summary;
mod sweep;
mod topology;

use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tonic::transport::Channel;

use crate::volume::Fence;
use cache::{Cache, Key};
use context::Context;
use driver::{Ability, Driver};
pub use error::{Error, Result};
use failover::Heartbeats;
use lease::{Election, Timing};
pub use orchestrator::Kubernetes;
use secrets::Strings;
pub use settings::Settings;

/// Does the jobs whenever this controller is the leader, until `shutdown`. A fence turns failover on.
pub async fn run(
    client: kube::Client,
    csi: Channel,
    settings: Settings,
    fence: Option<Arc<dyn Fence>>,
    shutdown: impl Future<Output = ()> + Send,
) -> Result<()> {
    let mut shutdown = pin!(shutdown);
    let driver = tokio::select! {
        driver = Driver::connect(csi) => driver?,
        () = &mut shutdown => return Ok(()),
    };
    let timing = if fence.is_some() { Timing::FAST } else { Timing::USUAL };
    let election = Election::new(client.clone(), &settings, timing);
    let campaign = async {
        loop {
            let mut heartbeats = Heartbeats::default();
            let elected = tokio::select! {
                elected = election.win() => elected,
                () = heartbeats.follow(client.clone()), if fence.is_some() => continue,
            };
            heartbeats.forget_if_all_silent(elected);
            let context = Context::new(client.clone(), driver.clone(), settings.clone());
            tokio::select! {
                biased;
                () = election.hold(elected) => {}
                _ = async { tokio::join!(context.watch(), work(&context, fence.as_deref(), heartbeats)) } => {}
            }
        }
    };
    tokio::select! {
        () = campaign => {}
        () = shutdown => {}
    }
    election.resign().await;
    Ok(())
}

async fn work(context: &Context, fence: Option<&dyn Fence>, heartbeats: Heartbeats) {
    context.ready().await;
    let jobs = [
        (Ability::CreateDeleteVolume, provision::run(context).boxed()),
        (Ability::CreateDeleteVolume, reclaim::run(context).boxed()),
        (Ability::CreateDeleteVolume, defaults::run(context).boxed()),
        (Ability::GetCapacity, capacity::run(context).boxed()),
        (Ability::PublishUnpublishVolume, attach::run(context).boxed()),
        (Ability::ExpandVolume, expand::run(context).boxed()),
        (Ability::CreateDeleteSnapshot, snapshots::run(context).boxed()),
    ];
    let jobs = jobs.into_iter().filter_map(|(needed, job)| context.driver.can(needed).then_some(job));
    let failover = fence.map(|fence| failover::run(context, fence, heartbeats).boxed());
    let drain = context.driver.is_node_local().then(|| drain::run(context).boxed());
    let sweep = (!context.driver.can(Ability::PublishUnpublishVolume)).then(|| sweep::run(context).boxed());
    join_all(jobs.chain([departures::run(context).boxed()]).chain(failover).chain(drain).chain(sweep)).await;
}
