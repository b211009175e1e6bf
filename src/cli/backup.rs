//! `stowage backup`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use serde_json::json;

use super::jobs::{self, Job};
use super::output::{Confirmation, or_dash, printable, table};
use super::referenced::{self, Force};
use super::volume::report::{backup_label, check_complete, label};
use super::{Driver, Exit, Failure, Options, failure, refuse, size, transfer};
use crate::admin::protocol;
use crate::backup::age;
use crate::restic::protocol::FileInfo;
use crate::settings::Result;
use crate::transfer::FileRequest;
use crate::volume::{Backup, JobKind, Referent};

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
    /// List the backups in the repository, oldest first.
    #[command(after_help = "Examples:\n  stowage backup list\n  stowage backup list shop/data-postgres-0")]
    List {
        /// Only those of this volume, which need not exist any more.
        volume: Option<String>,
    },
    /// Back a volume up now. Such a backup is kept until it is deleted.
    #[command(after_help = "Example:\n  stowage backup create shop/data-postgres-0")]
    Create {
        /// Its name, claim or id.
        volume: String,
    },
    /// List a folder of a backup.
    #[command(after_help = "Examples:\n  stowage backup files data\n  stowage backup files 3f9a1c07 etc/app")]
    Files {
        /// A backup's id, or a volume's name or claim for its latest.
        backup: String,

        /// From the volume's root.
        #[arg(default_value = "/")]
        path: String,
    },
    /// Write one file of a backup to a new file or to standard output.
    #[command(
        after_help = "Examples:\n  stowage backup get data etc/app/config.yaml config.yaml\n  stowage backup get 3f9a1c07 notes.txt"
    )]
    Get {
        /// A backup's id, or a volume's name or claim for its latest.
        backup: String,

        /// From the volume's root.
        path: String,

        /// [default: standard output]
        file: Option<PathBuf>,

        /// Accept a file of a backup that is torn.
        #[arg(long)]
        allow_torn: bool,
    },
    /// Delete backups. The next prune frees their space.
    #[command(
        after_help = "Examples:\n  stowage backup delete 3f9a1c07\n  stowage backup delete --volume shop/old-data --yes"
    )]
    Delete {
        /// Their ids.
        #[arg(required_unless_present = "volume", value_name = "BACKUP")]
        backups: Vec<String>,

        /// All backups of every volume that has had this name or claim.
        #[arg(long, conflicts_with = "backups")]
        volume: Option<String>,

        #[command(flatten)]
        confirmation: Confirmation,

        #[command(flatten)]
        force: Force,
    },
    /// Check that the repository has all that its backups need.
    #[command(after_help = "Examples:\n  stowage backup check\n  stowage backup check --read-data")]
    Check {
        /// Also download all data, and verify it.
        #[arg(long)]
        read_data: bool,
    },
    /// Free the space of deleted backups now. It also runs by itself, after the scheduled backups.
    #[command(after_help = "Example:\n  stowage backup prune")]
    Prune,
}

pub async fn run(Command { options, action }: Command) -> Result<()> {
    let driver = &Driver::connect(&options).await?;
    let (client, output) = (&driver.client, driver.output);
    match action {
        Action::List { volume } => list(driver, volume).await,
        Action::Create { volume } => {
            let volume = driver.volume(&volume).await?;
            let job = Job { driver, kind: JobKind::Backup, subject: volume.id.as_str() };
            let backup = job.follow(client.ask(protocol::BackUp(volume.id.clone()))).await?;
            if backup.torn {
                eprintln!(
                    "stowage: the directory was written to throughout, so the backup is torn; a database may not recover from it"
                );
            }
            let [data, uploaded] = [backup.data_bytes, backup.uploaded_bytes].map(size::show);
            output.print(&backup, |it| {
                format!("created backup {} of volume {}: {data}, {uploaded} uploaded", it.id, label(&volume))
            })
        }
        Action::Files { backup, path } => {
            let backup = driver.backup(&backup).await?;
            let files = client.ask(protocol::BackupFiles { backup: backup.id.clone(), path }).await?;
            if backup.torn {
                eprintln!("stowage: {} is torn", backup_label(&backup));
            }
            let header = ["TYPE", "MODE", "OWNER", "SIZE", "MODIFIED", "NAME"].map(String::from);
            output.print(&json!({ "items": files }), |_| table([header].into_iter().chain(files.iter().map(file_row))))
        }
        Action::Get { backup, path, file, allow_torn } => {
            let backup = driver.backup(&backup).await?;
            super::volume::report::check_whole(&backup, allow_torn)?;
            transfer::get_file(client, FileRequest { backup: backup.id, path }, file).await
        }
        Action::Delete { backups, volume, confirmation, force } => {
            delete(driver, &backups, volume, &confirmation, &force).await
        }
        Action::Check { read_data } => {
            let count = client.ask(protocol::CheckBackups { reads_data: read_data }).await?;
            let depth = if read_data { "all data was read" } else { "their data was not read" };
            output.print(&json!({ "backups": count, "read_data": read_data }), |_| {
                format!("no damage in {count} backup{}; {depth}", if count == 1 { "" } else { "s" })
            })
        }
        Action::Prune => {
            let freed = client.ask(protocol::PruneBackups).await?;
            output.print(&json!({ "freed_bytes": freed }), |_| format!("freed {}", size::show(freed)))
        }
    }
}

async fn list(driver: &Driver, of: Option<String>) -> Result<()> {
    let (mut jobs, inventory) = (driver.jobs().await, driver.client.ask(protocol::Backups { of }).await?.inventory);
    jobs.retain(|job| job.kind == JobKind::Backup);
    let header = ["ID", "VOLUME", "DRIVER", "CREATED", "AGE", "DATA", "KEPT", "STATE"].map(String::from);
    let listed = jobs::Listed { inventory, jobs, moves: Vec::new() };
    driver.output.print(&listed, |it| table([header].into_iter().chain(it.inventory.items.iter().map(row))))?;
    jobs::mention(&listed.jobs);
    check_complete(&listed.inventory.gaps)
}

fn row(backup: &Backup) -> [String; 8] {
    [
        backup.id.to_string(),
        backup.of.label().into(),
        backup.of.driver.clone(),
        format!("{:.0}", backup.created),
        age(backup.created).trim_end_matches(" ago").replace(' ', ""),
        size::show(backup.data_bytes).replace(' ', ""),
        if backup.of.name.is_some() { "until-deleted" } else { "by-retention" }.into(),
        or_dash(backup.torn.then_some("TORN")),
    ]
}

fn file_row(file: &FileInfo) -> [String; 6] {
    let FileInfo { name, kind, mode, uid, gid, size_bytes, modified } = file;
    [
        kind.clone(),
        mode.clone(),
        format!("{uid}:{gid}"),
        size_bytes.0.to_string(),
        format!("{modified:.0}"),
        name.clone(),
    ]
}

/// A volume's name must not stand for its latest backup here.
async fn delete(
    driver: &Driver,
    named: &[String],
    of: Option<String>,
    confirmation: &Confirmation,
    force: &Force,
) -> Result<()> {
    let all = driver.client.ask(protocol::Backups { of: of.clone() }).await?;
    let missing = |problem: String| Failure::new(Exit::NotFound, format!("{problem}; see `stowage backup list`"));
    let mut ids: BTreeSet<_> = all.inventory.items.iter().filter(|_| of.is_some()).map(|backup| &backup.id).collect();
    for typed in named.iter().map(|typed| typed.trim()) {
        let mut known = all.inventory.items.iter().map(|backup| &backup.id).chain(&all.damaged);
        ids.insert(
            known.find(|id| id.goes_by(typed)).ok_or_else(|| missing(format!("no backup has the id {typed:?}")))?,
        );
    }
    if ids.is_empty() {
        return Err(missing(format!("there is no backup of {:?}", of.unwrap_or_default())).into());
    }
    let references = force.references(driver, Referent::Snapshots).await?;
    for id in &ids {
        referenced::check_none(&format!("backup {id}"), references.to(id.snapshot_id().as_str()).first())?;
    }
    // A driver sees only its own snapshots in the orchestrator, but the backups of all.
    let foreign = all.inventory.items.iter().find(|it| ids.contains(&it.id) && it.of.driver != driver.info.driver);
    if let Some(backup) = foreign.filter(|_| force.checks(driver)) {
        let (id, owner) = (&backup.id, printable(&backup.of.driver));
        return refuse(format!(
            "backup {id} is of the driver {owner}, where a snapshot may refer to it; ask that driver, or give --force"
        ));
    }
    let volumes: BTreeSet<_> =
        all.inventory.items.iter().filter(|it| ids.contains(&it.id)).map(|it| printable(it.of.label())).collect();
    let (count, volumes) = (ids.len(), Vec::from_iter(volumes).join(", "));
    let what = format!(
        "{count} backup{}{}{volumes}",
        if count == 1 { "" } else { "s" },
        if volumes.is_empty() { "" } else { " of " }
    );
    confirmation.ask(&format!("Delete {what} for good?"))?;
    driver.client.ask(protocol::DeleteBackups(ids.iter().copied().cloned().collect())).await?;
    driver.output.print(&json!({ "deleted": ids }), |_| format!("deleted {what}"))
}
