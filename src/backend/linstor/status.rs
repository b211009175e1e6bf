//! The satellites and their pools, for `stowage status`.

use super::Cluster;
use super::model::{KIB, Node, StoragePool};
use crate::volume::{NodeId, NodeInfo, NodeLabel, PoolUsage, Result, Size};

fn label(satellite: &str) -> Option<NodeLabel> {
    satellite.parse::<NodeId>().ok().map(|id| id.label())
}

impl Cluster {
    pub async fn node_states(&self) -> Result<Vec<NodeInfo>> {
        let describe = |node: &Node| NodeInfo {
            name: label(&node.name),
            answers: node.is_online(),
            forgotten: false,
            evacuating: node.is_online() && !node.takes_replicas(),
            problem: (!node.is_online()).then(|| {
                let Node { name, connection_status, .. } = node;
                format!("LINSTOR shows satellite {name} as {connection_status}; start it, and see `linstor node list`")
            }),
        };
        Ok(self.api.satellites().await?.iter().map(describe).collect())
    }

    /// Leaves out the pools of offline satellites, for which LINSTOR has no true figures.
    pub async fn pool_usage(&self) -> Result<Vec<PoolUsage>> {
        let (nodes, pools) = (self.api.satellites().await?, self.api.storage_pools().await?);
        let replicas = self.api.replicas_with_volumes(None).await?;
        let is_online = |pool: &StoragePool| nodes.iter().any(|node| node.name == pool.node_name && node.is_online());
        let size = |kib: u64| Size(kib.saturating_mul(KIB));
        let usage = |pool: &StoragePool| {
            let [total, free] = [pool.total_capacity, pool.free_capacity].map(|kib| u64::try_from(kib?).ok());
            let (total, free) = (total?, free?);
            Some(PoolUsage {
                node: label(&pool.node_name),
                name: pool.storage_pool_name.clone(),
                size_bytes: size(total),
                granted_bytes: size(pool.granted_kib(&replicas)),
                used_bytes: size(total.saturating_sub(free)),
                free_bytes: size(free),
                grantable_bytes: None,
                problem: None,
            })
        };
        Ok(pools.iter().filter(|pool| pool.has_disks() && is_online(pool)).filter_map(usage).collect())
    }
}
