//! `stowage volume list` and `show`, and how the other commands speak of a volume or a snapshot.

use clap::Args;

use crate::admin::{SnapshotInfo, VolumeInfo, protocol};
use crate::backup::age;
use crate::cli::jobs::{self, Listed};
use crate::cli::output::{or_dash, printable, table};
use crate::cli::{Driver, Exit, Failure, moves, refuse, size};
use crate::pool::EntryKind;
use crate::settings::Result;
use crate::volume::{Backup, BackupError};

#[derive(Args)]
#[command(after_help = "Examples:
  stowage volume list
  stowage volume list --no-measure --output json")]
pub struct List {
    #[command(flatten)]
    measuring: Measuring,
}

#[derive(Args)]
#[command(after_help = "Examples:
  stowage volume show data
  stowage volume show shop/data-postgres-0 --output json")]
pub struct Show {
    /// Its name, claim or id.
    volume: String,

    #[command(flatten)]
    measuring: Measuring,
}

#[derive(Args)]
struct Measuring {
    /// Leave out the used space, which takes a walk through all files of a directory volume.
    #[arg(long)]
    no_measure: bool,
}

impl List {
    pub async fn run(self, driver: &Driver) -> Result<()> {
        let volumes = driver.client.ask(protocol::Volumes { measure: !self.measuring.no_measure });
        let (listed, moves) = tokio::join!(Listed::with_jobs(driver, EntryKind::Volumes, volumes), driver.moves());
        let listed = Listed { moves, ..listed? };
        let volumes = &listed.inventory;
        let header = ["NAME", "TYPE", "NODE", "SIZE", "USED", "LOCATION"].map(String::from);
        driver.output.print(&listed, |_| table([header].into_iter().chain(volumes.items.iter().map(row))))?;
        jobs::mention(&listed.jobs);
        moves::mention(&listed.moves);
        for volume in &volumes.items {
            if let Some(problem) = &volume.problem {
                eprintln!("stowage: volume {}: {}", label(volume), printable(problem));
            }
        }
        check_complete(&volumes.gaps)
    }
}

impl Show {
    pub async fn run(self, driver: &Driver) -> Result<()> {
        let request = protocol::Volume { named: self.volume, measure: !self.measuring.no_measure };
        driver.output.print(&driver.client.ask(request).await?, details)
    }
}

fn row(volume: &VolumeInfo) -> [String; 6] {
    [
        label(volume),
        or_dash(volume.kind),
        or_dash(nodes(volume)),
        size::show(volume.size_bytes),
        or_dash(volume.used_bytes.map(size::show)),
        or_dash(volume.location.as_ref()),
    ]
}

fn details(volume: &VolumeInfo) -> String {
    let facts = [
        ("Id", Some(volume.id.to_string())),
        ("Name", volume.name.clone()),
        ("Claim", volume.claim.clone()),
        ("Type", volume.kind.map(|kind| kind.to_string())),
        ("Node", nodes(volume)),
        ("Pool", volume.pool.as_ref().map(ToString::to_string)),
        ("Encrypted", volume.encrypted.then(|| "yes".into())),
        ("Many nodes", volume.many_nodes.then(|| "yes".into())),
        ("Size", Some(volume.size_bytes.to_string())),
        ("Used", volume.used_bytes.map(size::show)),
        ("Location", volume.location.clone()),
        ("Source", volume.source.clone()),
        ("Problem", volume.problem.clone()),
    ];
    let mounts = volume.mounts.iter().flatten().map(|path| ("Mounted at", Some(path.display().to_string())));
    fact_sheet(facts.into_iter().chain(mounts))
}

fn nodes(volume: &VolumeInfo) -> Option<String> {
    (!volume.nodes.is_empty()).then(|| volume.nodes.join(","))
}

/// A line for each fact that is known.
pub fn fact_sheet(facts: impl IntoIterator<Item = (&'static str, Option<String>)>) -> String {
    table(facts.into_iter().filter_map(|(name, value)| Some([format!("{name}:"), value?])))
}

pub fn label(volume: &VolumeInfo) -> String {
    printable(volume.label())
}

/// Such as "image, 1.0 GiB, on node worker-1".
pub fn summary(volume: &VolumeInfo) -> String {
    let enforcement = if volume.is_directory() && !volume.quota { " (not enforced)" } else { "" };
    let parts = [
        volume.kind.map(|kind| kind.to_string()),
        volume.encrypted.then(|| "encrypted".into()),
        volume.many_nodes.then(|| "for many nodes".into()),
        Some(size::show(volume.size_bytes) + enforcement),
        volume.used_bytes.map(|used| format!("{} used", size::show(used))),
        volume.pool.as_ref().map(|pool| format!("in pool {pool}")),
        nodes(volume).map(|nodes| format!("on node {}", printable(&nodes))),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// It knows only of the mounts on the node that was asked.
pub fn check_unmounted(volume: &VolumeInfo) -> Result<()> {
    let Some(path) = volume.mounts.iter().flatten().last() else { return Ok(()) };
    let name = label(volume);
    refuse(format!("volume {name} is still mounted at {path:?}; unmount it, or stop the workload that uses it"))
}

/// A script must not take a part of a list for the whole.
pub fn check_complete(gaps: &[String]) -> Result<()> {
    if gaps.is_empty() {
        return Ok(());
    }
    Err(Failure::new(Exit::Unreachable, format!("the list may be incomplete:\n  {}", gaps.join("\n  "))).into())
}

/// Such as "backup 3f9a1c07 of data, made 5h 10m ago".
pub fn backup_label(backup: &Backup) -> String {
    format!("backup {} of {}, made {}", backup.id, printable(backup.of.label()), age(backup.created))
}

pub fn check_whole(backup: &Backup, allow_torn: bool) -> Result<()> {
    if backup.torn && !allow_torn { refuse(BackupError::Torn(backup.id.clone()).to_string()) } else { Ok(()) }
}

pub fn snapshot_label(snapshot: &SnapshotInfo) -> String {
    printable(snapshot.known_as.as_deref().or(snapshot.name.as_deref()).unwrap_or(snapshot.id.as_str()))
}

pub fn created(snapshot: &SnapshotInfo) -> String {
    format!("{:.0}", snapshot.created)
}
