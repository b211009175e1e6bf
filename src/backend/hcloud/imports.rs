//! A volume that is being imported. It is created with a label that names its importer, which is removed last.
//!
//! Another driver ignores the label, and may give the volume to a workload. So the label alone never gets it deleted.

use super::marks::IMPORTING;
use super::model::{Action, Volume};
use super::{Error, NewVolume, Operations};
use crate::volume::{Holder, Result, VolumeId};

impl Operations {
    /// The label also tells whether this request made the volume, which the API cannot when a reply is lost.
    pub async fn begin_import(&self, mut new: NewVolume, importer: &Holder) -> Result<Option<Volume>> {
        new.labels.set(IMPORTING, &importer.to_string());
        let mut volume = self.ensure(&new).await?;
        if let Some(earlier) = volume.importer().filter(|its| its != importer) {
            self.delete_import(&volume, &earlier).await?;
            volume = self.ensure(&new).await?;
        }
        Ok(Some(volume).filter(|volume| volume.is_import_of(importer)))
    }

    /// Whoever discards an import detaches it, and then looks at the label again. So a volume that is still attached
    /// once it has lost the label is safe.
    pub async fn finish_import(&self, id: &VolumeId, server: u64, importer: &Holder) -> Result<bool> {
        let is_own = |volume: &Volume| volume.is_import_of(importer) && volume.server == Some(server);
        match self.find(id).await?.filter(is_own) {
            Some(volume) => Ok(self.set_label(&volume, IMPORTING, None).await?.server == Some(server)),
            None => Ok(false),
        }
    }

    /// No user asked for this deletion, so it also spares a volume that something else has detached: a workload may
    /// have used the importer's attachment.
    pub async fn discard_import(&self, id: &VolumeId, importer: &Holder) -> Result<()> {
        let Some(volume) = self.find(id).await?.filter(|volume| volume.is_import_of(importer)) else { return Ok(()) };
        if volume.server.is_none() && self.times_attached(&volume).await? != Some(0) {
            return Err(Error::ImportInDoubt(volume.id).into());
        }
        self.delete_import(&volume, importer).await
    }

    /// Fails if anyone but the importer has ever attached the volume.
    async fn delete_import(&self, volume: &Volume, importer: &Holder) -> Result<()> {
        let is_attach = |action: &&Action| action.command == "attach_volume" && action.status != "error";
        let history = self.api.history(volume.id).await?;
        let was_attached_again = history.is_none_or(|all| all.iter().filter(is_attach).count() > 1);
        if was_attached_again || volume.server.is_some() && !volume.is_attached_for_its_import() {
            return Err(Error::ImportInDoubt(volume.id).into());
        }
        self.delete_if(&volume.id.to_string().parse()?, |volume| volume.is_import_of(importer)).await
    }
}
