//! The space in the pool, and its volumes.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use prometheus_client::registry::Registry;

use super::text::{self, Labels, add_gauges};
use crate::backend::pool::{Census, Tally};
use crate::host::space::Space;
use crate::volume::Size;

/// How many volumes are held as text at a time. That of 10,000 would take megabytes.
const ENCODED_AT_ONCE: usize = 200;

/// `node` is empty for a shared pool, so that all nodes report it alike.
pub fn add_space(registry: &mut Registry, node: &str, Space { bytes, inodes }: &Space) {
    let mut add = |name, help, value| add_gauges(registry, name, help, [(vec![("node", node.into())], value)]);
    add("stowage_pool_size_bytes", "The size of the pool's filesystem", bytes.total);
    add("stowage_pool_used_bytes", "What is in use on the pool's filesystem", bytes.used);
    add("stowage_pool_available_bytes", "What can still be written to the pool", bytes.available);
    add("stowage_pool_inodes", "The inodes of the pool's filesystem", inodes.total);
    add("stowage_pool_available_inodes", "The inodes that are left", inodes.available);
}

pub fn add_totals(registry: &mut Registry, node: &str, Census { volumes, damaged, taken }: &Census) {
    let promised = volumes.iter().fold(0, |sum: u64, volume| sum.saturating_add(volume.size.0));
    let seconds = taken.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let mut add = |name, help, value| add_gauges(registry, name, help, [(vec![("node", node.into())], value)]);
    add("stowage_pool_promised_bytes", "The sum of the volumes' sizes", promised);
    add("stowage_pool_volumes", "The sound volumes in the pool", volumes.len() as u64);
    add("stowage_pool_damaged_volumes", "The volumes whose record or data cannot be read", *damaged);
    add("stowage_pool_listed_timestamp_seconds", "When the volumes were last listed", seconds);
}

/// The series of each volume, in parts that are encoded as they are taken.
pub fn volumes(driver: String, node: String, census: Arc<Census>) -> impl Iterator<Item = String> {
    let metric = move |name: &'static str, help: &'static str, value: fn(&Tally) -> Option<Size>| {
        let (driver, node, census) = (driver.clone(), node.clone(), census.clone());
        text::with_one_heading((0..census.volumes.len()).step_by(ENCODED_AT_ONCE).map(move |start| {
            let sample = |volume: &Tally| value(volume).map(|bytes| (labels(&node, volume), bytes.0));
            let samples = census.volumes[start..].iter().take(ENCODED_AT_ONCE).filter_map(sample);
            let mut registry = text::registry(&driver);
            add_gauges(&mut registry, name, help, samples);
            text::encode(&registry)
        }))
    };
    let sizes = metric("stowage_volume_size_bytes", "The size of a volume", |volume| Some(volume.size));
    sizes.chain(metric("stowage_volume_used_bytes", "What an image takes up in the pool", |volume| volume.used))
}

fn labels(node: &str, volume: &Tally) -> Labels {
    let Tally { id, name, claim, used, .. } = volume;
    let form = if used.is_some() { "image" } else { "directory" };
    let claim = claim.as_deref().unwrap_or_default();
    let labels = [("node", node), ("volume", id), ("name", name), ("claim", claim), ("type", form)];
    labels.map(|(label, value)| (label, value.to_owned())).into()
}
