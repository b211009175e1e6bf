//! `stowage snapshot`.

use std::collections::BTreeMap;

use clap::{Args, Subcommand};
use k8s_openapi::jiff::Timestamp;

use super::arguments::name;
use super::delete::{self, Deletable};
use super::jobs::{self, Job, Listed};
use super::output::{Confirmation, or_dash, table};
use super::referenced::Force;
use super::volume::report::{self, check_complete, created, fact_sheet, snapshot_label};
use super::{Driver, Options, failure, refuse, size, transfer};
use crate::admin::{SnapshotInfo, VolumeInfo};
use crate::pool::EntryKind;
use crate::proto::{CreateSnapshotRequest, DeleteSnapshotRequest};
use crate::settings::Result;
use crate::transfer::Subject;
use crate::volume::{ALLOW_TORN, JobKind, Name, Referent};

/// With the time added, a name still fits in LINSTOR's 48 bytes.
const STEM_BYTES: usize = 32;

#[derive(Args)]
#[command(after_help = failure::EXIT_CODES)]
pub struct Command {
    #[command(flatten)]
    options: Options,

    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// List the snapshots of all nodes, oldest first, and those that are being taken.
    #[command(after_help = "Examples:\n  stowage snapshot list\n  stowage snapshot list data --output json")]
    List {
        /// Only those of this volume.
        volume: Option<String>,
    },
    /// Show one snapshot.
    #[command(after_help = "Example:\n  stowage snapshot show before-upgrade")]
    Show {
        /// Its name, VolumeSnapshot or id.
        snapshot: String,
    },
    /// Take a snapshot of a volume. `stowage volume restore` goes back to it, and `stowage volume create` copies it.
    Create(Create),
    /// Delete snapshots, or cancel those that are still being taken. Volumes that were restored from them stay.
    #[command(after_help = "Examples:
  stowage snapshot delete before-upgrade
  stowage snapshot delete monday tuesday --yes")]
    Delete {
        /// Their names, VolumeSnapshots or ids.
        #[arg(required = true, value_name = "SNAPSHOT")]
        snapshots: Vec<String>,

        #[command(flatten)]
        confirmation: Confirmation,

        #[command(flatten)]
        force: Force,
    },
    /// Write a snapshot's data to a file or to standard output.
    Export(transfer::Export),
}

#[derive(Args)]
#[command(after_help = "Examples:
  stowage snapshot create data before-upgrade
  stowage snapshot create shop/data-postgres-0")]
struct Create {
    /// The volume's name, claim or id.
    volume: String,

    /// A name that no other snapshot has [default: the volume's, and the time]
    #[arg(value_parser = name)]
    name: Option<Name>,

    /// Accept a copy of a directory or raw device that is written to meanwhile.
    #[arg(long)]
    allow_torn: bool,
}

pub async fn run(Command { options, action }: Command) -> Result<()> {
    let driver = Driver::connect(&options);
    match action {
        Action::List { volume } => list(&driver.await?, volume.as_deref()).await,
        Action::Show { snapshot } => options.output.print(&driver.await?.snapshot(&snapshot).await?, details),
        Action::Create(create) => create.run(&driver.await?).await,
        Action::Delete { snapshots, confirmation, force } => {
            delete::run::<SnapshotInfo>(&driver.await?, &snapshots, &confirmation, &force).await
        }
        Action::Export(export) => export.run(&options, Subject::Snapshot).await,
    }
}

async fn list(driver: &Driver, of: Option<&str>) -> Result<()> {
    let mut listed = Listed::with_jobs(driver, EntryKind::Snapshots, driver.snapshots()).await?;
    let volumes = match of {
        Some(named) => {
            let volume = driver.volume(named).await?;
            listed.inventory.items.retain(|snapshot| snapshot.volume == volume.id);
            vec![volume]
        }
        None => driver.volumes().await?.items,
    };
    let header = ["NAME", "VOLUME", "TYPE", "NODE", "SIZE", "CREATED"].map(String::from);
    let labels: BTreeMap<_, _> = volumes.iter().map(|volume| (&volume.id, report::label(volume))).collect();
    let rows = listed.inventory.items.iter().map(|snapshot| row(snapshot, labels.get(&snapshot.volume).cloned()));
    driver.output.print(&listed, |_| table([header].into_iter().chain(rows)))?;
    jobs::mention(&listed.jobs);
    check_complete(&listed.inventory.gaps)
}

impl Create {
    async fn run(self, driver: &Driver) -> Result<()> {
        let (mut controller, others) = (driver.controller()?, driver.snapshots().await?.items);
        let volume = driver.volume(&self.volume).await?;
        let name = self.name.map_or_else(|| dated_name(&volume), |name| name.as_str().into());
        // For a name that is taken, CSI returns the old snapshot, which would look like a new one.
        let taken = || refuse(format!("a snapshot named {name:?} exists already; choose another name"));
        if others.iter().any(|other| other.name.as_ref() == Some(&name)) {
            return taken();
        }
        let parameters = self.allow_torn.then(|| (ALLOW_TORN.into(), "true".into())).into_iter().collect();
        let source_volume_id = volume.id.to_string();
        let request = CreateSnapshotRequest { name: name.clone(), source_volume_id, parameters, ..Default::default() };
        let call = async { Ok(controller.create_snapshot(request).await?.into_inner().snapshot.unwrap_or_default()) };
        let id = Job { driver, kind: JobKind::Snapshot, subject: &name }.follow_copy(call).await?.snapshot_id;
        // LINSTOR lists a name that is invalid there as a hash, which the check above misses.
        if others.iter().any(|other| other.id.as_str() == id) {
            return taken();
        }
        let say = |snapshot: &_| {
            format!("created snapshot {} of volume {}", snapshot_label(snapshot), report::label(&volume))
        };
        driver.output.print(&driver.snapshot(&id).await?, say)
    }
}

fn dated_name(volume: &VolumeInfo) -> String {
    let stem = report::label(volume).replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    format!("{stem:.STEM_BYTES$}-{}", Timestamp::now().strftime("%Y%m%d-%H%M%S"))
}

impl Deletable for SnapshotInfo {
    const NOUN: &str = "snapshot";
    const MADE_BY: JobKind = JobKind::Snapshot;
    const REFERENT: Referent = Referent::Snapshots;

    async fn find(driver: &Driver, named: &str) -> Result<Self> {
        driver.snapshot(named).await
    }

    async fn delete(&self, driver: &Driver) -> Result<()> {
        let request = DeleteSnapshotRequest { snapshot_id: self.id.to_string(), ..Default::default() };
        Ok(driver.controller()?.delete_snapshot(request).await.map(drop)?)
    }

    fn id(&self) -> &str {
        self.id.as_str()
    }

    fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    fn label(&self) -> String {
        snapshot_label(self)
    }

    fn loss(&self, _: bool) -> String {
        format!("{}, taken {}", size::show(self.size_bytes), created(self))
    }
}

/// A snapshot outlives its volume, which then has only its claim or its id to go by.
fn row(snapshot: &SnapshotInfo, volume: Option<String>) -> [String; 6] {
    [
        snapshot_label(snapshot),
        volume.or(snapshot.claim.clone()).unwrap_or(snapshot.volume.to_string()),
        or_dash(snapshot.kind),
        or_dash(snapshot.node.as_ref()),
        size::show(snapshot.size_bytes),
        created(snapshot),
    ]
}

fn details(snapshot: &SnapshotInfo) -> String {
    fact_sheet([
        ("Id", Some(snapshot.id.to_string())),
        ("Name", snapshot.name.clone()),
        ("VolumeSnapshot", snapshot.known_as.clone()),
        ("Volume", Some(snapshot.volume.to_string())),
        ("Claim", snapshot.claim.clone()),
        ("Type", snapshot.kind.map(|kind| kind.to_string())),
        ("Node", snapshot.node.clone()),
        ("Size", Some(snapshot.size_bytes.to_string())),
        ("Location", snapshot.location.clone()),
        ("Created", Some(created(snapshot))),
    ])
}
