//! How much room a class has.

use super::Cluster;
use super::model::{KIB, Node, StoragePool};
use super::options::{Manual, Policy, VolumeOptions};
use crate::volume::{Capacity, Result, Size, Topology};

impl Cluster {
    /// The free space of the pools within reach of `place`. A volume can be as large as the pool that would take its
    /// last replica.
    pub async fn capacity(&self, options: &VolumeOptions, place: Option<Topology>) -> Result<Capacity> {
        let (rules, pools) = (options.group.preview(&self.api).await?, self.api.storage_pools().await?);
        let mut nodes = self.api.satellites().await?;
        let replicas = match &options.policy {
            Policy::Manual(Manual { with_disk, .. }) => {
                nodes.retain(|node| with_disk.iter().any(|name| name.eq_ignore_ascii_case(&node.name)));
                with_disk.len()
            }
            _ => rules.replicas(),
        };
        nodes.retain(takes_replicas);
        let named = &rules.storage_pool_list;
        let is_named = |pool: &str| named.is_empty() || named.iter().any(|name| name.eq_ignore_ascii_case(pool));
        let is_eligible = |pool: &&StoragePool| is_named(&pool.storage_pool_name) && pool.provider_kind != "DISKLESS";
        let free_on = |node: &str| -> Vec<u64> {
            let own = pools.iter().filter(is_eligible).filter(|pool| pool.node_name == node);
            own.map(|pool| u64::try_from(pool.free_capacity.unwrap_or(0)).unwrap_or(0).saturating_mul(KIB)).collect()
        };

        let around = place.map_or_else(|| vec![Topology([].into())], |place| options.access.around([&place]));
        let near: Vec<_> = self.labelling.nodes_in(&nodes, &around).iter().flat_map(|node| free_on(node)).collect();
        let mut best: Vec<_> = nodes.iter().filter_map(|node| free_on(&node.name).into_iter().max()).collect();
        best.sort_unstable();
        let last_replica = best.iter().rev().nth(replicas - 1).copied();
        let largest = last_replica.min(near.iter().max().copied()).unwrap_or(0);
        Ok(Capacity { available: Size(near.into_iter().fold(0, u64::saturating_add)), largest_volume: Size(largest) })
    }
}

fn takes_replicas(node: &Node) -> bool {
    let is_barred = node.props.get("AutoplaceTarget").is_some_and(|value| value.eq_ignore_ascii_case("false"));
    node.is_online() && !is_barred && !node.flags.has_any(&["EVICTED", "EVACUATE"])
}
