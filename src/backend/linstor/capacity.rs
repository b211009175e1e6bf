//! How much room a class has.

use super::Cluster;
use super::model::{KIB, Replica, StoragePool};
use super::options::{Manual, Policy, VolumeOptions};
use crate::volume::{Capacity, Result, Size, Topology};

/// How many times its free space LINSTOR grants of a thin pool, unless told otherwise.
const USUAL_THIN_RATIO: f64 = 20.0;

/// What one pool offers, in bytes.
struct Room<'a> {
    node: &'a str,
    available: u64,
    largest_volume: u64,
}

impl<'a> Room<'a> {
    /// Under a ratio, what counts is the size of the pool's volumes and not what they have written.
    fn of(pool: &'a StoragePool, ratio: Option<f64>, replicas: &[Replica]) -> Self {
        let bytes = |kib: f64| (kib as u64).saturating_mul(KIB);
        let free = pool.free_capacity.unwrap_or(0) as f64;
        let left =
            ratio.map(|ratio| pool.total_capacity.unwrap_or(0) as f64 * ratio - pool.granted_kib(replicas) as f64);
        let largest = if pool.is_thin() { free * pool.free_space_ratio().unwrap_or(USUAL_THIN_RATIO) } else { free };
        let largest_volume = bytes(left.map_or(largest, |left| left.min(largest)));
        Self { node: &pool.node_name, available: bytes(left.unwrap_or(free)), largest_volume }
    }
}

impl Cluster {
    /// The room in the pools within reach of `place`. A volume can be as large as the pool that would take its last
    /// replica allows.
    pub async fn capacity(&self, options: &VolumeOptions, place: Option<Topology>) -> Result<Capacity> {
        let (rules, mut pools) = (options.group.preview(&self.api).await?, self.api.storage_pools().await?);
        let (mut nodes, mut copies) = (self.api.satellites().await?, rules.replicas());
        if let Policy::Manual(manual @ Manual { with_disk, .. }) = &options.policy {
            nodes.retain(|node| manual.may_hold_data(&node.name));
            copies = if with_disk.is_empty() { copies } else { with_disk.len() };
        }
        nodes.retain(|node| node.takes_replicas());
        pools.retain(|pool| rules.allows(pool));
        let ratio = |pool: &StoragePool| pool.total_ratio().into_iter().chain(options.over_provision).reduce(f64::min);
        let has_ratio = pools.iter().any(|pool| ratio(pool).is_some());
        let replicas = if has_ratio { self.api.replicas_with_volumes(None).await? } else { Vec::new() };
        let rooms: Vec<_> = pools.iter().map(|pool| Room::of(pool, ratio(pool), &replicas)).collect();

        let around = place.map_or_else(|| vec![Topology([].into())], |place| options.access.around([&place]));
        let within_reach = options.labelling.nodes_in(&nodes, &around);
        let near = || rooms.iter().filter(|room| within_reach.iter().any(|node| node == room.node));
        let available = near().map(|room| room.available).fold(0, u64::saturating_add);
        let best_on = |node: &str| rooms.iter().filter(|room| room.node == node).map(|room| room.largest_volume).max();
        let mut best: Vec<_> = nodes.iter().filter_map(|node| best_on(&node.name)).collect();
        best.sort_unstable();
        let last_replica = best.iter().rev().nth(copies - 1).copied();
        let largest = last_replica.min(near().map(|room| room.largest_volume).max()).unwrap_or(0);
        Ok(Capacity { available: Size(available), largest_volume: Size(largest.min(available)) })
    }
}
