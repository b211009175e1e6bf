//! `stowage volume unmount`. It touches only what the ledger has a note of.

use std::fs;
use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;
use tonic::Request;
use tonic::metadata::MetadataValue;

use super::driver::{Driver, Measure, refuse};
use super::ledger::{Ledger, Note};
use super::mount::check_can_mount;
use super::place;
use super::report::label;
use crate::cli::Result;
use crate::cli::failure::{Exit, Failure};
use crate::csi::BY_HAND;
use crate::host::{Context, files};
use crate::proto::{ControllerUnpublishVolumeRequest, NodeUnpublishVolumeRequest, NodeUnstageVolumeRequest};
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
        check_can_mount(driver)?;
        let teardown = Teardown { driver, ledger: &Ledger::open(driver.socket())? };
        let (volume, notes) = self.select(&teardown).await?;
        let mut unmounted = Vec::new();
        for mut note in notes {
            place::check_not_inside(&note.path)?;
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
        let volume = match driver.volume(subject, Measure::No).await {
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

fn is_not_found(error: &(dyn std::error::Error + 'static)) -> bool {
    error.downcast_ref().is_some_and(|failure: &Failure| failure.exit == Exit::NotFound)
}

fn not_ours(path: &Path) -> String {
    format!("the mount at {path:?} is not from `stowage volume mount`; stop the workload that has it, or use umount")
}

fn report(unmounted: &[PathBuf]) -> String {
    let lines: Vec<_> = unmounted.iter().map(|path| format!("unmounted {path:?}")).collect();
    if lines.is_empty() { "it was not mounted here".into() } else { lines.join("\n") }
}

pub fn by_hand<T>(message: T, is_held: bool) -> Request<T> {
    let mut request = Request::new(message);
    if is_held {
        request.metadata_mut().insert(BY_HAND, MetadataValue::from_static("true"));
    }
    request
}

/// The steps that undo a mount. Each is safe to repeat.
pub struct Teardown<'a> {
    pub driver: &'a Driver,
    pub ledger: &'a Ledger,
}

impl Teardown<'_> {
    /// Says whether there was a mount.
    pub async fn take_down(&self, note: &Note) -> Result<bool> {
        let was_mounted = place::is_mounted(&note.path)?;
        // Files that someone has put in the bare folder since are theirs, and the driver would move them to `rescued`.
        if was_mounted || place::is_vacant(&note.path)? {
            let (volume_id, target_path) = (note.volume.to_string(), note.path.display().to_string());
            self.driver.node()?.node_unpublish_volume(NodeUnpublishVolumeRequest { volume_id, target_path }).await?;
            note.folder.map_or(Ok(()), |folder| folder.restore(&note.path))?;
        }
        self.release(note).await?;
        Ok(was_mounted && !place::is_mounted(&note.path)?)
    }

    /// For a note whose mount is gone, or never came.
    pub async fn release(&self, note: &Note) -> Result<()> {
        self.unstage(note).await?;
        if !note.stays_attached {
            self.detach_if_unused(&note.volume, note.is_held).await?;
        }
        self.ledger.remove(note)
    }

    pub async fn unstage(&self, note: &Note) -> Result<()> {
        if self.driver.attaches() {
            return Ok(());
        }
        let staging = self.ledger.staging(note);
        let (volume_id, staging_target_path) = (note.volume.to_string(), staging.display().to_string());
        self.driver.node()?.node_unstage_volume(NodeUnstageVolumeRequest { volume_id, staging_target_path }).await?;
        files::absent_as_none(fs::remove_dir(&staging)).doing(|| format!("remove {staging:?}"))?;
        Ok(())
    }

    /// With `is_held`, only while the attachment is that of a mount by hand.
    async fn detach_if_unused(&self, id: &VolumeId, is_held: bool) -> Result<()> {
        if !self.driver.attaches() {
            return Ok(());
        }
        let is_unused = match self.driver.volume(id.as_str(), Measure::No).await {
            Err(error) if is_not_found(&*error) => false,
            found => found?.mounts.is_some_and(|mounts| mounts.is_empty()),
        };
        if is_unused {
            let (volume_id, node_id) = (id.to_string(), self.driver.node_id());
            let request = ControllerUnpublishVolumeRequest { volume_id, node_id, ..Default::default() };
            self.driver.controller()?.controller_unpublish_volume(by_hand(request, is_held)).await?;
        }
        Ok(())
    }
}
