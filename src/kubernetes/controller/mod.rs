//! The jobs of the usual Kubernetes sidecars, done by one elected controller as a CSI client of the driver.
//!
//! No job spawns a task: all of them are one future, so dropping it stops every one at once.
//!
//! # Permissions
//!
//! | Scope | Group | Resource | Verbs |
//! | --- | --- | --- | --- |
//! | cluster | core | `persistentvolumes` | get, list, watch, create, patch, delete |
//! | cluster | core | `persistentvolumeclaims` | get, list, watch, patch |
//! | cluster | core | `persistentvolumeclaims/status` | patch |
//! | cluster | core | `nodes` | list, watch |
//! | cluster | core | `events` | get, create, patch |
//! | cluster | core | `secrets` | get, and only if a class names a secret |
//! | cluster | `storage.k8s.io` | `storageclasses`, `csinodes`, `csidrivers` | list, watch |
//! | cluster | `storage.k8s.io` | `volumeattachments` | get, list, watch, patch, and only if the driver attaches |
//! | cluster | `storage.k8s.io` | `volumeattachments/status` | patch, and only if the driver attaches |
//! | cluster | `snapshot.storage.k8s.io` | `volumesnapshots` | get, patch |
//! | cluster | `snapshot.storage.k8s.io` | `volumesnapshotclasses` | get |
//! | cluster | `snapshot.storage.k8s.io` | `volumesnapshotcontents` | get, list, watch, patch |
//! | cluster | `snapshot.storage.k8s.io` | `volumesnapshotcontents/status` | patch |
//! | own namespace | core | `configmaps` | get, list, create, delete |
//! | own namespace | `coordination.k8s.io` | `leases` | get, create, update |
//! | own namespace | `storage.k8s.io` | `csistoragecapacities` | list, watch, create, patch, delete |
//!
//! Failover needs more, which `docs/failover.md` lists.

mod attach;
mod cache;
mod capability;
mod capacity;
mod class;
mod context;
mod departures;
mod driver;
mod error;
mod events;
mod expand;
mod failover;
mod lease;
mod metadata;
mod provision;
mod quantity;
mod queue;
mod reclaim;
mod resource;
mod secrets;
mod settings;
mod snapshots;
mod status;
mod summary;
mod topology;

use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tonic::transport::Channel;

use crate::volume::Fence;
use context::Context;
use driver::Driver;
pub use error::Error;
use failover::Heartbeats;
use lease::{Election, Timing};
pub use settings::Settings;

/// Does the jobs whenever this controller is the leader, until `shutdown`. A fence turns failover on.
pub async fn run(
    client: kube::Client,
    csi: Channel,
    settings: Settings,
    fence: Option<Arc<dyn Fence>>,
    shutdown: impl Future<Output = ()> + Send,
) -> Result<(), Error> {
    let mut shutdown = pin!(shutdown);
    let driver = tokio::select! {
        driver = Driver::connect(csi) => driver?,
        () = &mut shutdown => return Ok(()),
    };
    let timing = if fence.is_some() { Timing::BRISK } else { Timing::USUAL };
    let election = Election::new(client.clone(), &settings, timing);
    let lead_in_turn = async {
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
        () = lead_in_turn => {}
        () = shutdown => {}
    }
    election.resign().await;
    Ok(())
}

async fn work(context: &Context, fence: Option<&dyn Fence>, heartbeats: Heartbeats) {
    context.ready().await;
    let jobs: Vec<BoxFuture<()>> = vec![
        provision::run(context).boxed(),
        reclaim::run(context).boxed(),
        capacity::run(context).boxed(),
        attach::run(context).boxed(),
        expand::run(context).boxed(),
        snapshots::run(context).boxed(),
        departures::run(context).boxed(),
    ];
    join_all(jobs.into_iter().chain(fence.map(|fence| failover::run(context, fence, heartbeats).boxed()))).await;
}
