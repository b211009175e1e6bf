//! What the backends that keep a pool have in common, alone or with peers.

mod contents;
mod relay;

use std::sync::Arc;

use async_trait::async_trait;
use contents::PoolContents;
pub use relay::Relay;
use tokio::time::Instant;

use super::{Backend, Context};
use crate::doctor::{Checks, Finding};
use crate::host::container::Container;
use crate::metrics::{Metrics, Parts, Sampler};
use crate::peers::{Cluster, PoolMembers};
use crate::pool::{self, Account, Pool, PoolMetrics, Pools};
use crate::settings::Result;
use crate::volume::ControllerBackend;

/// Gives the default pool its settings, which the node's other pools then take from it.
pub fn configure(context: &Context, pool: Pool) -> Pool {
    let kubelet = (context.on_kubernetes && context.mode.serves_node()).then(|| context.lasting_folder.clone());
    pool.with_account(Account::new(context.headroom, kubelet))
        .with_restorer(context.restorer.clone())
        .with_key_file(context.key_file)
}

/// `route` makes the controller of a process that has peers.
pub fn build(
    mut context: Context,
    pools: Pools,
    route: impl FnOnce(Arc<Cluster>) -> Arc<dyn ControllerBackend>,
) -> Result<Backend> {
    let (pool, id, features, mode) = (&pools.home, context.node_id()?, context.kind.features(), context.mode);
    if mode.serves_node() && context.forgotten.contains(pool.node()) {
        let node = pool.node();
        return Err(format!("this node, {node}, is in --forget-nodes; take it out there, or do not start it").into());
    }
    // A controller that has peers keeps no volumes, because nothing on its node could mount them.
    let own = (mode.serves_node() || context.peering.is_none()).then(|| pools.clone());
    if own.is_some() {
        context.container.iter().try_for_each(|container| check_lasts(pool, container))?;
        // Without its pool the driver can still unmount, and can tell each caller what is wrong.
        pools
            .recover()
            .unwrap_or_else(|error| tracing::error!(%error, "serving without a pool until this is put right"));
    }
    let (cluster, peer_server) = context.peering.take().map_or((None, None), |peering| {
        peering.start(context.driver, own.clone(), context.forgotten.clone(), features.is_node_local)
    });
    let node = mode.serves_node().then(|| context.node(id, pools.clone()));
    let has_catalogs = features.is_node_local && peer_server.is_some();
    let contents =
        node.clone().map(|node| PoolContents { pools: pools.clone(), node, cluster: cluster.clone(), has_catalogs });
    let members =
        Arc::new(PoolMembers { pool: pool.clone(), cluster: cluster.clone(), mode, flagged: context.forgotten });
    let metrics = PooledMetrics {
        driver: context.driver.into(),
        pool: own.clone().map(PoolMetrics::new),
        cluster: cluster.clone(),
        peers: Sampler::resting(0),
    };
    Ok(Backend {
        features,
        backup_access: contents.clone().map(|it| Arc::new(it) as _),
        contents: contents.map(|it| Box::new(it) as _),
        cluster: cluster.clone(),
        relay: cluster.clone().map(Relay::new),
        node,
        controller: Some(cluster.map_or_else(|| Arc::new(pools.clone()) as _, route)),
        fence: None,
        moves: None,
        members: Some(members.clone()),
        pool_path: own.as_ref().map(|own| own.home.path().into()),
        checks: Arc::new(PooledChecks {
            pools: pool::checks::Examiner::new(own),
            members,
            container: context.container,
        }),
        metrics: Some(Box::new(metrics)),
        peer_server,
    })
}

/// A pool that cannot be looked at is left for its first use to report, since the driver must still be able to unmount.
fn check_lasts(pool: &Pool, container: &Container) -> Result<()> {
    let Ok(Some(place)) = container.ephemeral_storage(pool.path()) else { return Ok(()) };
    let (path, fix) = (pool.path().display(), container.how_to_keep(pool.path()));
    Err(format!("the pool {path} lies {place}, so its volumes would be lost; {fix}").into())
}

struct PooledChecks {
    pools: pool::checks::Examiner,
    members: Arc<PoolMembers>,
    container: Option<Container>,
}

#[async_trait]
impl Checks for PooledChecks {
    async fn run(&self) -> Vec<Finding> {
        let of_pool = self.pools.run(self.container.clone());
        <[_; 2]>::from(tokio::join!(of_pool, self.members.examine())).concat()
    }
}

struct PooledMetrics {
    driver: String,
    pool: Option<PoolMetrics>,
    cluster: Option<Arc<Cluster>>,
    peers: Sampler<String>,
}

#[async_trait]
impl Metrics for PooledMetrics {
    async fn collect(&self, deadline: Instant) -> Parts {
        let of_peers = async {
            let (cluster, driver) = (self.cluster.clone()?, self.driver.clone());
            self.peers.latest(deadline, async move { Some(cluster.metrics(&driver).await) }).await
        };
        let (peers, pool) = tokio::join!(of_peers, async { self.pool.as_ref()?.collect(&self.driver, deadline).await });
        Box::new(peers.map(Arc::unwrap_or_clone).into_iter().chain(pool.into_iter().flatten()))
    }
}
