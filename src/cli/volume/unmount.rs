//! `stowage volume unmount`. It touches only what the ledger has a note of.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;

use super::ledger::{Ledger, Note};
use super::place;
use super::report::label;
use super::teardown::Teardown;
use crate::cli::{Driver, Exit, Failure, is_not_found, refuse};
use crate::settings::Result;
use crate::volume::VolumeId;

#[derive(Args)]
#[command(after_help = "Examples:
  stowage volume unmount data
  stowage volume unmount /mnt/data
  stowage volume unmount ./uploads")]
pub struct Unmount {
    /// A volume's name, claim or id, for all its mounts; or the path of one mount, starting with / or ./
    #[arg(value_name = "VOLUME|PATH")]
    subject: String,

    /// Also detach a disk that was attached to this node by something else, or before a reboot.
    #[arg(long)]
    detach: bool,
}

impl Unmount {
    pub async fn run(self, driver: &Driver) -> Result<()> {
        driver.check_can_mount()?;
        let teardown = Teardown { driver, ledger: &Ledger::open(&driver.client.socket)? };
        let (volume, notes) = self.select(&teardown).await?;
        let mut unmounted = Vec::new();
        for mut note in notes {
            place::check_not_inside(&note.path)?;
            place::check_no_mount_inside(&note.path)?;
            note.stays_attached &= !self.detach;
            note.is_held &= !self.detach;
            if teardown.take_down(&note).await? {
                unmounted.push(note.path);
            }
        }
        driver.output.print(&json!({ "id": volume, "unmounted": unmounted }), |_| report(&unmounted))
    }

    async fn select(&self, teardown: &Teardown<'_>) -> Result<(VolumeId, Vec<Note>)> {
        let (Teardown { driver, ledger }, subject) = (teardown, self.subject.trim());
        // A path needs no answer from the storage, which may be gone.
        if matches!(subject.split_once('/').map_or(subject, |(first, _)| first), "" | "." | "..") {
            return noted_at(ledger, &place::resolve(subject)?);
        }
        // Nor does a name that it was mounted under, which may since have passed to a volume that was restored.
        if let Some(id) = ledger.volume_named(subject)? {
            return ledger.of(&id).map(|notes| (id, notes));
        }
        let volume = match driver.volume(subject).await {
            Err(error) if is_not_found(&*error) => {
                return place::resolve(subject).and_then(|path| noted_at(ledger, &path)).map_err(|_| error);
            }
            found => found?,
        };
        let notes = ledger.of(&volume.id)?;
        match volume.mounts.iter().flatten().last() {
            _ if !notes.is_empty() => {}
            Some(path) => return refuse(format!("volume {}: {}", label(&volume), not_ours(path))),
            // The driver sees only its own mounts, so having none does not show that a disk is unused.
            None if self.detach => teardown.detach_if_unused(&volume.id, false).await?,
            None => {}
        }
        Ok((volume.id, notes))
    }
}

fn noted_at(ledger: &Ledger, path: &Path) -> Result<(VolumeId, Vec<Note>)> {
    match ledger.at(path)? {
        Some(note) => Ok((note.volume.clone(), vec![note])),
        None if place::is_mounted(path)? => refuse(not_ours(path)),
        None => Err(Failure::new(Exit::NotFound, format!("nothing is mounted at {path:?}")).into()),
    }
}

fn not_ours(path: &Path) -> String {
    format!("the mount at {path:?} is not from `stowage volume mount`; stop the workload that has it, or use umount")
}

fn report(unmounted: &[PathBuf]) -> String {
    let lines: Vec<_> = unmounted.iter().map(|path| format!("unmounted {path:?}")).collect();
    if lines.is_empty() { "it was not mounted here".into() } else { lines.join("\n") }
}
