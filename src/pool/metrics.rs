//! The space in each pool, its volumes, and the moves that leave the node.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use futures_util::future::join_all;
use prometheus_client::registry::Registry;
use tokio::time::Instant;

use super::account::Room;
use super::stats::{EntryStats, PoolStats};
use super::{EntryKind, Pool, Pools};
use crate::host::space::Space;
use crate::metrics::text::{self, Labels, add_gauges};
use crate::metrics::{Parts, Sampler, on_own_thread};
use crate::volume::{Error, MoveStatus, Phase, Size};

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
enum Reading {
    Usable(Figures),
    /// An extra pool whose disk this node has never had.
    Absent,
}

struct Figures {
    space: Space,
    room: Room,
    /// `None` unless this is a node's default pool, and the notes of its moves can be read.
    moves: Option<Vec<MoveStatus>>,
}

impl Reading {
    fn of(pool: &Pool) -> Option<Self> {
        let root = match pool.root() {
            Err(Error::NoPool { .. }) => return Some(Self::Absent),
            other => other.ok()?,
        };
        let moves = pool.owner().filter(|_| pool.home().is_none()).and_then(|_| root.peek_at_outgoing().ok());
        Some(Self::Usable(Figures { space: root.space().ok()?, room: root.room().ok()?, moves }))
    }
}

struct Meter {
    pool: Pool,
    reading: Sampler<Reading>,
    stats: Sampler<PoolStats>,
}

struct Sample {
    labels: Labels,
    /// A pool that does not answer has no figures, since old ones would hide that.
    reading: Option<Arc<Reading>>,
    stats: Option<Arc<PoolStats>>,
}

impl Sample {
    fn figures(&self) -> Option<&Figures> {
        if let Reading::Usable(figures) = self.reading.as_deref()? { Some(figures) } else { None }
    }
}

impl Meter {
    async fn sample(&self, node: &str, deadline: Instant) -> Sample {
        let (measured, listed) = (self.pool.clone(), self.pool.clone());
        // Had the filesystem gone meanwhile, the rest of the volumes would have seemed deleted or damaged.
        let list = move || listed.root().ok()?.stats(EntryKind::Volumes).ok().filter(|_| listed.open_folder().is_ok());
        let reading = self.reading.current(deadline, on_own_thread(move || Reading::of(&measured))).await;
        let labels = vec![("node", node.into()), ("pool", self.pool.name().to_string())];
        let mut sample = Sample { labels, reading, stats: None };
        if sample.figures().is_some() {
            sample.stats = self.stats.latest(deadline, on_own_thread(list)).await;
        }
        sample
    }
}

pub struct PoolMetrics {
    /// It is empty for a shared pool, so that all nodes report the same series.
    node: String,
    meters: Vec<Meter>,
}

impl PoolMetrics {
    pub fn new(pools: Pools) -> Self {
        let meter = |pool: &Pool| Meter {
            pool: pool.clone(),
            reading: Sampler::resting(0),
            stats: Sampler::resting(STATS_REST),
        };
        Self {
            node: pools.home.owner().map(ToString::to_string).unwrap_or_default(),
            meters: pools.all().map(meter).collect(),
        }
    }

    pub async fn collect(&self, driver: &str, deadline: Instant) -> Option<Parts> {
        let samples = join_all(self.meters.iter().map(|meter| meter.sample(&self.node, deadline))).await;
        let mut registry = text::registry(driver);
        // The default pool's state is the driver's readiness.
        let extras =
            samples.iter().skip(1).filter(|sample| !matches!(sample.reading.as_deref(), Some(Reading::Absent)));
        let usable = extras.map(|sample| (sample.labels.clone(), sample.figures().is_some().into()));
        add_gauges(
            &mut registry,
            "stowage_extra_pool_usable",
            "Whether an extra pool that the node has had answers",
            usable,
        );
        add_space(&mut registry, &samples);
        let moves = samples.iter().filter_map(|sample| sample.figures()?.moves.as_ref());
        moves.for_each(|moves| add_moves(&mut registry, &self.node, moves));
        add_totals(&mut registry, &samples);
        let listed = samples.into_iter().filter_map(|sample| Some((sample.labels, sample.stats?))).collect();
        Some(Box::new([text::encode(&registry)].into_iter().chain(volumes(driver.into(), listed))))
    }
}

fn add_space(registry: &mut Registry, samples: &[Sample]) {
    let mut add = |name, help, value: fn(&Figures) -> u64| {
        add_gauges(
            registry,
            name,
            help,
            samples.iter().filter_map(|it| Some((it.labels.clone(), value(it.figures()?)))),
        );
    };
    add("stowage_pool_size_bytes", "The size of the pool's filesystem or thin pool", |it| it.space.bytes.total);
    add("stowage_pool_used_bytes", "What is in use there", |it| it.space.bytes.used);
    add("stowage_pool_available_bytes", "What can still be written to the pool", |it| it.space.bytes.available);
    add("stowage_pool_inodes", "The inodes of the pool's filesystem", |it| it.space.inodes.total);
    add("stowage_pool_available_inodes", "The inodes that are left", |it| it.space.inodes.available);
    add("stowage_pool_grantable_bytes", "What a new reserved volume or a copy can be given", |it| {
        it.room.grantable().0
    });
    add("stowage_pool_headroom_bytes", "What reservations and copies leave free", |it| it.room.headroom);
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

fn add_totals(registry: &mut Registry, samples: &[Sample]) {
    fn sum(stats: &PoolStats, value: fn(&EntryStats) -> Option<u64>) -> u64 {
        stats.sound.iter().filter_map(value).fold(0, u64::saturating_add)
    }
    let mut add = |name, help, value: fn(&PoolStats) -> u64| {
        add_gauges(
            registry,
            name,
            help,
            samples.iter().filter_map(|it| Some((it.labels.clone(), value(it.stats.as_ref()?)))),
        );
    };
    add("stowage_pool_promised_bytes", "The sum of the volumes' sizes", |all| sum(all, |it| Some(it.size.0)));
    add("stowage_pool_reserved_bytes", "The sum of the reserved volumes' sizes", |all| {
        sum(all, |it| it.preallocate.then_some(it.size.0))
    });
    add("stowage_pool_reservation_missing_bytes", "The part of that which their images do not hold", |all| {
        sum(all, |it| it.used.filter(|_| it.preallocate).map(|used| it.size.0.saturating_sub(used.0)))
    });
    add("stowage_pool_volumes", "The sound volumes in the pool", |all| all.sound.len() as u64);
    add("stowage_pool_damaged_volumes", "The volumes whose record or data cannot be read", |all| {
        all.failures.len() as u64
    });
    add("stowage_pool_listed_timestamp_seconds", "When the volumes were last listed", |all| {
        all.taken.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
    });
}

/// The series of each volume, in parts that are encoded as they are taken.
fn volumes(driver: String, pools: Vec<(Labels, Arc<PoolStats>)>) -> impl Iterator<Item = String> {
    let metric = move |name: &'static str, help: &'static str, value: fn(&EntryStats) -> Option<Size>| {
        let driver = driver.clone();
        let parts = pools.clone().into_iter().flat_map(|(of_pool, stats)| {
            (0..stats.sound.len()).step_by(ENCODED_AT_ONCE).map(move |start| (of_pool.clone(), stats.clone(), start))
        });
        text::with_one_heading(parts.map(move |(of_pool, stats, start)| {
            let sample = |volume: &EntryStats| value(volume).map(|bytes| (labels(&of_pool, volume), bytes.0));
            let samples = stats.sound[start..].iter().take(ENCODED_AT_ONCE).filter_map(sample);
            let mut registry = text::registry(&driver);
            add_gauges(&mut registry, name, help, samples);
            text::encode(&registry)
        }))
    };
    let sizes = metric("stowage_volume_size_bytes", "The size of a volume", |volume| Some(volume.size));
    sizes.chain(metric("stowage_volume_used_bytes", "What an image takes up in the pool", |volume| volume.used))
}

fn labels(of_pool: &Labels, volume: &EntryStats) -> Labels {
    let EntryStats { id, name, claim, kind, .. } = volume;
    let claim = claim.as_deref().unwrap_or_default();
    let own = [("volume", &**id), ("name", name), ("claim", claim), ("type", &kind.to_string())]
        .map(|(label, value)| (label, value.to_owned()));
    of_pool.iter().cloned().chain(own).collect()
}
