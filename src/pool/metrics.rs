//! The space in the pool, its volumes, and the moves that leave it.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use prometheus_client::registry::Registry;
use tokio::time::Instant;

use super::account::Room;
use super::stats::{EntryStats, PoolStats};
use super::{EntryKind, Pool};
use crate::host::space::Space;
use crate::metrics::text::{self, Labels, add_gauges};
use crate::metrics::{Parts, Sampler, on_own_thread};
use crate::volume::{MoveStatus, Phase, Size};

/// Listing the volumes takes a twentieth of the time at most, since a network filesystem pays dearly for it.
const STATS_REST: u32 = 19;

/// How many volumes are held as text at a time. The text for 10,000 would take megabytes.
const ENCODED_AT_ONCE: usize = 200;

const PHASES: [(Phase, &str); 6] = [
    (Phase::Copying, "copying"),
    (Phase::Stopping, "stopping"),
    (Phase::Sealed, "sealed"),
    (Phase::HandedOver, "handed_over"),
    (Phase::Undoing, "undoing"),
    (Phase::Undone, "undone"),
];

/// What is cheap enough to measure at each scrape.
struct Reading {
    space: Space,
    room: Room,
    /// `None` for a shared pool, which nothing leaves, or if a move's note cannot be read.
    moves: Option<Vec<MoveStatus>>,
}

impl Reading {
    fn of(pool: &Pool) -> Option<Self> {
        let root = pool.root().ok()?;
        let moves = pool.owner().and_then(|_| root.peek_at_outgoing().ok());
        Some(Self { space: Space::at(pool.path()).ok()?, room: root.room().ok()?, moves })
    }
}

pub struct PoolMetrics {
    pool: Pool,
    reading: Sampler<Reading>,
    stats: Sampler<PoolStats>,
}

impl PoolMetrics {
    pub fn new(pool: Pool) -> Self {
        Self { pool, reading: Sampler::resting(0), stats: Sampler::resting(STATS_REST) }
    }

    /// A pool that does not answer has no figures, since old ones would hide that.
    pub async fn collect(&self, driver: &str, deadline: Instant) -> Option<Parts> {
        let (measured, listed) = (self.pool.clone(), self.pool.clone());
        // Had the filesystem gone meanwhile, the rest of the volumes would have seemed deleted or damaged.
        let list = move || listed.root().ok()?.stats(EntryKind::Volumes).ok().filter(|_| listed.open_folder().is_ok());
        let reading = self.reading.current(deadline, on_own_thread(move || Reading::of(&measured))).await?;
        let stats = self.stats.latest(deadline, on_own_thread(list)).await;

        // The label is empty for a shared pool, so that all nodes report the same series.
        let node = self.pool.owner().map(ToString::to_string).unwrap_or_default();
        let mut registry = text::registry(driver);
        add_space(&mut registry, &node, &reading.space, reading.room);
        reading.moves.iter().for_each(|moves| add_moves(&mut registry, &node, moves));
        stats.iter().for_each(|stats| add_totals(&mut registry, &node, stats));
        let volumes = stats.map(|stats| volumes(driver.into(), node, stats));
        Some(Box::new([text::encode(&registry)].into_iter().chain(volumes.into_iter().flatten())))
    }
}

fn add_space(registry: &mut Registry, node: &str, Space { bytes, inodes }: &Space, room: Room) {
    let mut add = |name, help, value| add_gauges(registry, name, help, [(vec![("node", node.into())], value)]);
    add("stowage_pool_size_bytes", "The size of the pool's filesystem", bytes.total);
    add("stowage_pool_used_bytes", "What is in use on the pool's filesystem", bytes.used);
    add("stowage_pool_available_bytes", "What can still be written to the pool", bytes.available);
    add("stowage_pool_inodes", "The inodes of the pool's filesystem", inodes.total);
    add("stowage_pool_available_inodes", "The inodes that are left", inodes.available);
    add("stowage_pool_grantable_bytes", "What a new reserved volume or a copy can be given", room.grantable().0);
    add("stowage_pool_headroom_bytes", "What reservations and copies leave free", room.headroom);
}

/// Every phase has a series at all times, so that a move leaves none behind and a rule can compare with the past.
fn add_moves(registry: &mut Registry, node: &str, moves: &[MoveStatus]) {
    let in_phase = |phase| moves.iter().filter(move |status| status.it.phase == phase);
    let mut add = |name, help, value: &dyn Fn(Phase) -> u64| {
        let sample =
            |(phase, label): (Phase, &str)| (vec![("node", node.into()), ("phase", label.into())], value(phase));
        add_gauges(registry, name, help, PHASES.map(sample));
    };
    add("stowage_moves", "The moves that leave the node", &|phase| in_phase(phase).count() as u64);
    add("stowage_move_phase_seconds", "The longest time that one of them has been in its phase", &|phase| {
        in_phase(phase).filter_map(|status| status.it.since.elapsed().ok()).max().unwrap_or_default().as_secs()
    });
    let left = moves.iter().map(|status| status.total.saturating_sub(status.done)).fold(0, u64::saturating_add);
    let help = "What the running passes of those moves have yet to go through";
    add_gauges(registry, "stowage_move_remaining_bytes", help, [(vec![("node", node.into())], left)]);
}

fn add_totals(registry: &mut Registry, node: &str, PoolStats { sound: volumes, failures, taken }: &PoolStats) {
    let promised = volumes.iter().fold(0, |sum: u64, volume| sum.saturating_add(volume.size.0));
    let (reserved, missing) = volumes.iter().filter(|volume| volume.preallocate).fold((0u64, 0u64), |sums, volume| {
        let missing = volume.used.map_or(0, |used| volume.size.0.saturating_sub(used.0));
        (sums.0.saturating_add(volume.size.0), sums.1.saturating_add(missing))
    });
    let seconds = taken.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let mut add = |name, help, value| add_gauges(registry, name, help, [(vec![("node", node.into())], value)]);
    add("stowage_pool_promised_bytes", "The sum of the volumes' sizes", promised);
    add("stowage_pool_reserved_bytes", "The sum of the reserved volumes' sizes", reserved);
    add("stowage_pool_reservation_missing_bytes", "The part of that which their images do not hold", missing);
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
