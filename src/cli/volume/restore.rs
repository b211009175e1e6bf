//! `stowage volume restore`, which puts a volume back to one of its snapshots, or to a backup.

use std::collections::BTreeMap;

use clap::Args;

use super::report::{backup_label, check_unmounted, check_whole, created, label, snapshot_label, summary};
use crate::admin::{VolumeInfo, protocol};
use crate::backup::NO_PASSPHRASE;
use crate::cli::jobs::Job;
use crate::cli::output::Confirmation;
use crate::cli::{Driver, refuse};
use crate::doctor::shell_word;
use crate::settings::Result;
use crate::volume::{ALLOW_TORN, JobKind};

#[derive(Args)]
#[command(after_help = "Examples:
  stowage volume restore data --from-snapshot before-upgrade
  stowage volume restore shop/data-postgres-0 --from-snapshot nightly --yes
  stowage volume restore data --from-backup data
  stowage volume restore data --cancel")]
pub struct Restore {
    /// Its name, claim or id. No workload may be using it.
    volume: String,

    /// The name or id of one of its own snapshots.
    #[arg(long, value_name = "SNAPSHOT", required_unless_present_any = ["cancel", "from_backup"])]
    from_snapshot: Option<String>,

    /// The id of any backup, or a volume's name or claim for its latest.
    #[arg(long, value_name = "BACKUP", conflicts_with_all = ["from_snapshot", "cancel"])]
    from_backup: Option<String>,

    /// Accept a backup that is torn.
    #[arg(long, requires = "from_backup")]
    allow_torn: bool,

    /// On Nomad, confirm that a Hetzner volume has no passphrase, which the new registration would lack.
    #[arg(long, requires = "from_backup")]
    no_passphrase: bool,

    /// Stop a restore that is running, so that the volume keeps its present data.
    #[arg(long, conflicts_with = "from_snapshot")]
    cancel: bool,

    #[command(flatten)]
    confirmation: Confirmation,
}

impl Restore {
    pub async fn run(self, driver: &Driver) -> Result<()> {
        if let Some(named) = &self.from_backup {
            return self.run_with_backup(driver, named).await;
        }
        if driver.attaches() {
            return refuse(format!(
                "{} volumes cannot be restored in place; make a new one with `stowage volume create` or `import`",
                driver.info.backend
            ));
        }
        driver.controller()?;
        let volume = driver.volume(&self.volume).await?;
        let job = Job { driver, kind: JobKind::Restore, subject: volume.id.as_str() };
        let Some(named) = &self.from_snapshot else { return cancel(job, &volume).await };

        // The driver checks these too, but only after the question.
        let snapshot = driver.snapshot(named).await?;
        let (name, source) = (label(&volume), snapshot_label(&snapshot));
        let word = shell_word(&name);
        if snapshot.volume != volume.id {
            return refuse(format!(
                "snapshot {source} was taken of another volume than {name}; choose one from `stowage snapshot list \
                 {word}`, or make a new volume with `stowage volume create --from-snapshot`"
            ));
        }
        check_unmounted(&volume)?;
        self.confirmation.ask(&format!(
            "This destroys for good all that was written to volume {name} since {}, when snapshot {source} was \
             taken.\nTo keep that too, first run `stowage snapshot create {word}`.\nRestore?",
            created(&snapshot)
        ))?;

        let request = protocol::Restore { volume: volume.id.clone(), snapshot: snapshot.id };
        let restored = job.follow(driver.client.ask(request)).await?;
        driver.output.print(&restored, |it| format!("restored volume {name} to snapshot {source}: {}", summary(it)))
    }

    async fn run_with_backup(&self, driver: &Driver, named: &str) -> Result<()> {
        let (volume, backup) = (driver.volume(&self.volume).await?, driver.backup(named).await?);
        let (name, source) = (label(&volume), backup_label(&backup));
        check_whole(&backup, self.allow_torn)?;
        check_unmounted(&volume)?;
        self.confirmation.ask(&match driver.attaches() {
            true => format!("This gives {name} a new disk, filled from {source}. The old disk is kept.\nRestore?"),
            false => format!(
                "This destroys for good all that volume {name} holds, and puts {source} in its place.\nRestore?"
            ),
        })?;
        let switches = [(ALLOW_TORN, self.allow_torn), (NO_PASSPHRASE, self.no_passphrase)];
        let parameters = BTreeMap::from(switches.map(|(name, is_on)| (name.into(), is_on.to_string()))).into();
        let request = protocol::RestoreBackup { volume: volume.id.clone(), backup: backup.id, parameters };
        let job = Job { driver, kind: JobKind::Restore, subject: volume.id.as_str() };
        let restored = job.follow_copy(driver.client.ask(request)).await?;
        if restored.id != volume.id {
            eprintln!("once you have checked the new disk, run `stowage volume delete {}`", volume.id);
        }
        driver.output.print(&restored, |it| format!("restored volume {name} from {source}: {}", summary(it)))
    }
}

async fn cancel(job: Job<'_>, volume: &VolumeInfo) -> Result<()> {
    let name = label(volume);
    let Some(running) = job.find().await else {
        return refuse(format!("no restore of volume {name} is running; it may have ended already"));
    };
    job.cancel().await?;
    let remark = "it keeps its data, unless the copy had just ended";
    job.driver.output.print(&running, |_| format!("stopped the restore of volume {name}; {remark}"))
}
