//! `stowage volume restore`, which puts a volume back to one of its snapshots.

use clap::Args;

use super::report::{check_unmounted, created, label, snapshot_label, summary};
use crate::admin::{VolumeInfo, protocol};
use crate::cli::jobs::Job;
use crate::cli::output::Confirmation;
use crate::cli::{Driver, refuse};
use crate::settings::Result;
use crate::volume::JobKind;

#[derive(Args)]
#[command(after_help = "Examples:
  stowage volume restore data --from-snapshot before-upgrade
  stowage volume restore shop/data-postgres-0 --from-snapshot nightly --yes
  stowage volume restore data --cancel")]
pub struct Restore {
    /// Its name, claim or id. No workload may be using it.
    volume: String,

    /// The name or id of one of its own snapshots.
    #[arg(long, value_name = "SNAPSHOT", required_unless_present = "cancel")]
    from_snapshot: Option<String>,

    /// Stop a restore that is running, so that the volume keeps its present data.
    #[arg(long, conflicts_with = "from_snapshot")]
    cancel: bool,

    #[command(flatten)]
    confirmation: Confirmation,
}

impl Restore {
    pub async fn run(self, driver: &Driver) -> Result<()> {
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
        if snapshot.volume != volume.id {
            return refuse(format!(
                "snapshot {source} was taken of another volume than {name}; choose one from `stowage snapshot list \
                 {name}`, or make a new volume with `stowage volume create --from-snapshot`"
            ));
        }
        check_unmounted(&volume)?;
        self.confirmation.ask(&format!(
            "This destroys for good all that was written to volume {name} since {}, when snapshot {source} was \
             taken.\nTo keep that too, first run `stowage snapshot create {name}`.\nRestore?",
            created(&snapshot)
        ))?;

        let request = protocol::Restore { volume: volume.id.clone(), snapshot: snapshot.id };
        let restored = job.follow(driver.client.ask(request)).await?;
        driver.output.print(&restored, |it| format!("restored volume {name} to snapshot {source}: {}", summary(it)))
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
