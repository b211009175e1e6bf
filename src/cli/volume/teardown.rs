//! The calls that undo a mount by hand.

use std::fs;

use tonic::Request;
use tonic::metadata::MetadataValue;

use super::ledger::{Ledger, Note};
use super::place;
use crate::cli::{Driver, is_not_found};
use crate::csi::BY_HAND;
use crate::host::{Context, files};
use crate::proto::{ControllerUnpublishVolumeRequest, NodeUnpublishVolumeRequest, NodeUnstageVolumeRequest};
use crate::settings::Result;
use crate::volume::VolumeId;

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
    /// Returns whether a mount was removed.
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

    /// Cleans up after a mount that is gone or was never made.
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

    /// With `is_held`, this detaches only if no orchestrator has taken the attachment over.
    pub async fn detach_if_unused(&self, id: &VolumeId, is_held: bool) -> Result<()> {
        if !self.driver.attaches() {
            return Ok(());
        }
        let is_unused = match self.driver.volume(id.as_str()).await {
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
