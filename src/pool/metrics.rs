//! The space in the pool, and its volumes.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use prometheus_client::registry::Registry;
use tokio::time::Instant;

use super::stats::{EntryStats, PoolStats};
use super::{EntryKind, Pool};
use crate::host::space::Space;
use crate::metrics::text::{self, Labels, add_gauges};
use crate::metrics::{Parts, Sampler, on_own_thread};
use crate::volume::Size;

/// Listing the volumes takes a twentieth of the time at most, since a network filesystem pays dearly for it.
const STATS_REST: u32 = 19;

/// How many volumes are held as text at a time. The text for 10,000 would take megabytes.
const ENCODED_AT_ONCE: usize = 200;

pub struct PoolMetrics {
    pool: Pool,
    space: Sampler<Space>,
    stats: Sampler<PoolStats>,
}

impl PoolMetrics {
    pub fn new(pool: Pool) -> Self {
        Self { pool, space: Sampler::resting(0), stats: Sampler::resting(STATS_REST) }
    }

    /// A pool that does not answer has no figures, since old ones would hide that.
    pub async fn collect(&self, driver: &str, deadline: Instant) -> Option<Parts> {
        let (measured, listed) = (self.pool.clone(), self.pool.clone());
        let measure = move || measured.root().ok().and_then(|_open| Space::at(measured.path()).ok());
        // Had the filesystem gone meanwhile, the rest of the volumes would have seemed deleted or damaged.
        let list = move || listed.root().ok()?.stats(EntryKind::Volumes).ok().filter(|_| listed.open_folder().is_ok());
        let space = self.space.current(deadline, on_own_thread(measure)).await?;
        let stats = self.stats.latest(deadline, on_own_thread(list)).await;

        // The label is empty for a shared pool, so that all nodes report the same series.
        let node = self.pool.owner().map(ToString::to_string).unwrap_or_default();
        let mut registry = text::registry(driver);
        add_space(&mut registry, &node, &space);
        stats.iter().for_each(|stats| add_totals(&mut registry, &node, stats));
        let volumes = stats.map(|stats| volumes(driver.into(), node, stats));
        Some(Box::new([text::encode(&registry)].into_iter().chain(volumes.into_iter().flatten())))
    }
}

fn add_space(registry: &mut Registry, node: &str, Space { bytes, inodes }: &Space) {
    let mut add = |name, help, value| add_gauges(registry, name, help, [(vec![("node", node.into())], value)]);
    add("stowage_pool_size_bytes", "The size of the pool's filesystem", bytes.total);
    add("stowage_pool_used_bytes", "What is in use on the pool's filesystem", bytes.used);
    add("stowage_pool_available_bytes", "What can still be written to the pool", bytes.available);
    add("stowage_pool_inodes", "The inodes of the pool's filesystem", inodes.total);
    add("stowage_pool_available_inodes", "The inodes that are left", inodes.available);
}

fn add_totals(registry: &mut Registry, node: &str, PoolStats { sound: volumes, failures, taken }: &PoolStats) {
    let promised = volumes.iter().fold(0, |sum: u64, volume| sum.saturating_add(volume.size.0));
    let seconds = taken.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let mut add = |name, help, value| add_gauges(registry, name, help, [(vec![("node", node.into())], value)]);
    add("stowage_pool_promised_bytes", "The sum of the volumes' sizes", promised);
    add("stowage_pool_volumes", "The sound volumes in the pool", volumes.len() as u64);
    add("stowage_pool_damaged_volumes", "The volumes whose record or data cannot be read", failures.len() as u64);
    add("stowage_pool_listed_timestamp_seconds", "When the volumes were last listed", seconds);
}

/// The series of each volume, in parts that are encoded as they are taken.
fn volumes(driver: String, node: String, stats: Arc<PoolStats>) -> impl Iterator<Item = String> {
    let metric = move |name: &'static str, help: &'static str, value: fn(&EntryStats) -> Option<Size>| {
        let (driver, node, stats) = (driver.clone(), node.clone(), stats.clone());
        text::with_one_heading((0..stats.sound.len()).step_by(ENCODED_AT_ONCE).map(move |start| {
            let sample = |volume: &EntryStats| value(volume).map(|bytes| (labels(&node, volume), bytes.0));
            let samples = stats.sound[start..].iter().take(ENCODED_AT_ONCE).filter_map(sample);
            let mut registry = text::registry(&driver);
            add_gauges(&mut registry, name, help, samples);
            text::encode(&registry)
        }))
    };
    let sizes = metric("stowage_volume_size_bytes", "The size of a volume", |volume| Some(volume.size));
    sizes.chain(metric("stowage_volume_used_bytes", "What an image takes up in the pool", |volume| volume.used))
}

fn labels(node: &str, volume: &EntryStats) -> Labels {
    let EntryStats { id, name, claim, kind, .. } = volume;
    let claim = claim.as_deref().unwrap_or_default();
    [("node", node), ("volume", id), ("name", name), ("claim", claim), ("type", &kind.to_string())]
        .map(|(label, value)| (label, value.to_owned()))
        .into()
}
