//! `stowage volume mount`.

use std::path::Path;

use clap::Args;
use serde_json::json;

use super::ledger::{Ledger, Note};
use super::place::{self, Folder};
use super::report::label;
use super::teardown::{Teardown, by_hand};
use crate::admin::VolumeInfo;
use crate::cli::{Driver, refuse};
use crate::host::filesystem::FsType;
use crate::proto::volume_capability::access_mode::Mode;
use crate::proto::{ControllerPublishVolumeRequest, NodePublishVolumeRequest, VolumeCapability};
use crate::settings::Result;

#[derive(Args)]
#[command(after_help = "Examples:
  stowage volume mount data /mnt/data
  stowage volume mount shop/uploads ./uploads --read-only --flags noexec,noatime
  stowage volume mount raw /mnt/raw-device --block")]
pub struct Mount {
    /// Its name, claim or id.
    volume: String,

    /// An empty folder, or a new name in a folder that exists.
    path: String,

    /// Refuse writes through this mount.
    #[arg(long, short)]
    read_only: bool,

    /// Mount flags, such as noexec,noatime. May be repeated.
    #[arg(long, conflicts_with = "block")]
    flags: Vec<String>,

    /// What a blank image or disk is formatted with: ext4, xfs or btrfs [default: the volume's own, or ext4]
    #[arg(long, conflicts_with = "block")]
    filesystem: Option<FsType>,

    /// Put the raw device at the path, and format nothing.
    #[arg(long)]
    block: bool,
}

impl Mount {
    pub async fn run(self, driver: &Driver) -> Result<()> {
        driver.check_can_mount()?;
        let (path, ledger) = (place::resolve(&self.path)?, Ledger::open(&driver.client.socket)?);
        let volume = driver.volume(&self.volume).await?;
        let teardown = Teardown { driver, ledger: &ledger };
        // A directory that lies on no one node is in a shared pool, and may be mounted on all of them.
        let is_for_all_nodes = volume.is_directory() && volume.nodes.is_empty() || volume.many_nodes && !self.block;
        let mode = if is_for_all_nodes { Mode::MultiNodeMultiWriter } else { Mode::SingleNodeWriter };
        match (ledger.at(&path)?, place::is_mounted(&path)?) {
            // The driver checks that it is mounted in the same way.
            (Some(note), true) if note.volume == volume.id => self.publish(&teardown, &note, mode).await?,
            (_, true) => {
                return refuse(format!("{path:?} has something mounted on it; unmount that, or use another path"));
            }
            (stale, false) => {
                check_free(&path, driver, &ledger)?;
                if let Some(stale) = stale.filter(|stale| stale.volume != volume.id) {
                    teardown.release(&stale).await?;
                }
                // The attachment of an export is not this command's to hold.
                let is_held = !is_for_all_nodes;
                let stays_attached = is_held && is_attached_by_another(driver, &ledger, &volume)?;
                let names = [Some(self.volume.trim().into()), volume.name.clone(), volume.claim.clone()];
                let (volume, names, folder) =
                    (volume.id.clone(), names.into_iter().flatten().collect(), Folder::at(&path));
                let note = Note { volume, names, folder, path: path.clone(), stays_attached, is_held };
                self.mount_anew(&teardown, &note, mode).await?;
            }
        }
        let outcome = json!({ "id": volume.id, "path": path });
        driver.output.print(&outcome, |_| format!("mounted volume {} at {path:?}", label(&volume)))
    }

    async fn mount_anew(&self, teardown: &Teardown<'_>, note: &Note, mode: Mode) -> Result<()> {
        teardown.ledger.add(note)?;
        if let Err(error) = self.publish(teardown, note, mode).await {
            if let Err(left) = teardown.release(note).await {
                eprintln!("stowage: cannot clear up: {left}; run `stowage volume unmount` on {:?} later", note.path);
            }
            return Err(error);
        }
        // The driver accepts a mount that its caller sees under any path, as Nomad needs.
        if !place::is_mounted(&note.path)? {
            teardown.take_down(note).await?;
            return refuse(format!(
                "the driver's {:?} is not this command's; run the command where the driver runs",
                note.path
            ));
        }
        Ok(())
    }

    async fn publish(&self, teardown: &Teardown<'_>, note: &Note, mode: Mode) -> Result<()> {
        let Teardown { driver, ledger } = teardown;
        let volume_capability = Some(VolumeCapability::new(self.block, self.filesystem, self.flags.clone(), mode));
        let mut request = NodePublishVolumeRequest {
            volume_id: note.volume.to_string(),
            target_path: note.path.display().to_string(),
            volume_capability: volume_capability.clone(),
            readonly: self.read_only,
            ..Default::default()
        };
        if driver.attaches() {
            let (volume_id, node_id) = (note.volume.to_string(), driver.node_id());
            let attach = ControllerPublishVolumeRequest { volume_id, node_id, volume_capability, ..Default::default() };
            let attached = driver.controller()?.controller_publish_volume(by_hand(attach, note.is_held)).await?;
            request.publish_context = attached.into_inner().publish_context;
        } else {
            request.staging_target_path = ledger.staging(note).display().to_string();
        }
        driver.node()?.node_publish_volume(request).await?;
        // The published mount no longer needs the staging mount. That lies beside the socket, where anything that
        // cleans the folder could delete the volume's files.
        teardown.unstage(note).await
    }
}

fn check_free(path: &Path, driver: &Driver, ledger: &Ledger) -> Result<()> {
    let pool = driver.info.pool.as_ref().and_then(|pool| pool.canonicalize().ok());
    if pool.is_some_and(|pool| path.starts_with(pool)) || path.starts_with(&ledger.folder) {
        return refuse(format!("{path:?} lies among stowage's own files; use another path"));
    }
    // The driver would make it for root alone, and leave it behind.
    if let Some(parent) = path.parent().filter(|parent| !parent.is_dir()) {
        return refuse(format!("there is no folder {parent:?}; make it first, or correct the path"));
    }
    if !place::is_vacant(path)? {
        return refuse(format!("{path:?} is not empty, and a mount would hide what is there; use another path"));
    }
    place::check_not_inside(path)
}

fn is_attached_by_another(driver: &Driver, ledger: &Ledger, volume: &VolumeInfo) -> Result<bool> {
    let is_attached = driver.attaches() && volume.nodes.contains(&driver.node_id());
    let is_by_us = ledger.of(&volume.id)?.iter().any(|note| !note.stays_attached);
    Ok(is_attached && !is_by_us)
}
