//! Answers a scrape.

use std::sync::Arc;
use std::time::Duration;

use prometheus_client::registry::Registry;
use tokio::time::{Instant, timeout_at};

use super::peers::Peers;
use super::reading::{Reading, on_own_thread};
use super::text::{self, add_gauges};
use super::{calls, pool, requests};
use crate::admin::{Admin, DriverInfo};
use crate::backend::pool::Census;
use crate::host::space::Space;

/// How long a scrape waits, in all. Prometheus gives up after 10 seconds, and would then learn nothing.
const PATIENCE: Duration = Duration::from_secs(3);
/// Listing the volumes takes a twentieth of the time at most, since a network filesystem pays dearly for it.
const CENSUS_REST: u32 = 19;

/// Does nothing between scrapes.
pub struct Exporter {
    admin: Arc<Admin>,
    backends_own: Arc<Registry>,
    space: Reading<Space>,
    census: Reading<Census>,
    peers: Reading<Peers>,
}

impl Exporter {
    /// `backends_own` is passed on as it is.
    pub fn new(admin: Arc<Admin>, backends_own: Arc<Registry>) -> Self {
        let (space, census, peers) = (Reading::resting(0), Reading::resting(CENSUS_REST), Reading::resting(0));
        Self { admin, backends_own, space, census, peers }
    }

    /// The text, in parts. A driver that cannot tell in time whether it is ready is not.
    pub async fn scrape(&self, is_ready: impl Future<Output = bool>) -> Box<dyn Iterator<Item = String> + Send> {
        let deadline = Instant::now() + PATIENCE;
        let (is_ready, (space, census), peers) =
            tokio::join!(timeout_at(deadline, is_ready), self.measure_pool(deadline), self.greet_peers(deadline));

        let mut registry = text::registry(&self.admin.info.driver);
        self.add_identity(&mut registry, is_ready.unwrap_or(false));
        calls::register(&mut registry);
        requests::register(&mut registry);
        let owner = self.admin.pool.as_ref().filter(|_| self.admin.info.backend == "local");
        let owner = owner.map(|pool| pool.node().to_string()).unwrap_or_default();
        if let Some(space) = space {
            pool::add_space(&mut registry, &owner, &space);
        }
        if let Some(census) = &census {
            pool::add_totals(&mut registry, &owner, census);
        }
        if let Some(peers) = peers {
            peers.add_to(&mut registry);
        }
        let volumes = census.map(|census| pool::volumes(self.admin.info.driver.clone(), owner, census));
        Box::new([&registry, &*self.backends_own].map(text::encode).into_iter().chain(volumes.into_iter().flatten()))
    }

    fn add_identity(&self, registry: &mut Registry, is_ready: bool) {
        let DriverInfo { version, backend, node, .. } = &self.admin.info;
        let node = ("node", node.as_ref().map(|node| node.label().to_string()).unwrap_or_default());
        let build = vec![node.clone(), ("backend", backend.clone()), ("version", version.clone())];
        add_gauges(registry, "stowage_build_info", "The release that is running", [(build, 1)]);
        add_gauges(registry, "stowage_ready", "Whether the driver can serve", [(vec![node], is_ready.into())]);
    }

    /// A pool that does not answer has no figures, since old ones would hide that.
    async fn measure_pool(&self, deadline: Instant) -> (Option<Arc<Space>>, Option<Arc<Census>>) {
        let Some((measured, listed)) = self.admin.pool.clone().map(|pool| (pool.clone(), pool)) else {
            return (None, None);
        };
        match self.space.current(deadline, on_own_thread(move || measured.space().ok())).await {
            None => (None, None),
            space => (space, self.census.latest(deadline, on_own_thread(move || listed.census().ok())).await),
        }
    }

    async fn greet_peers(&self, deadline: Instant) -> Option<Arc<Peers>> {
        let (cluster, own) = (self.admin.cluster.clone()?, self.admin.pool.as_ref().map(|pool| pool.node().clone()));
        self.peers.latest(deadline, async { Some(Peers::greet(cluster, own).await) }).await
    }
}
