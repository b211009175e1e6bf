//! A volume that is being imported. It is made with a label that names its importer, and loses that last.

use super::marks::IMPORTING;
use super::model::Volume;
use super::operations::{NewVolume, Operations};
use crate::volume::{Holder, Result, VolumeId};

impl Operations {
    /// The label also tells whether this request made the volume, which the API cannot when a reply is lost.
    pub async fn begin_import(&self, mut new: NewVolume, importer: &Holder) -> Result<Option<Volume>> {
        new.labels.set(IMPORTING, &importer.to_string());
        let mut volume = self.ensure(&new).await?;
        if let Some(earlier) = volume.importer().filter(|its| its != importer) {
            self.discard_import(&volume.id.to_string().parse()?, &earlier).await?;
            volume = self.ensure(&new).await?;
        }
        Ok(Some(volume).filter(|volume| volume.importer().as_ref() == Some(importer)))
    }

    /// Whoever discards an import detaches it, and then looks at the label again. So a volume that is still attached
    /// once it has lost the label is safe.
    pub async fn finish_import(&self, id: &VolumeId, server: u64, importer: &Holder) -> Result<bool> {
        let is_own = |volume: &Volume| volume.importer().as_ref() == Some(importer) && volume.server == Some(server);
        match self.find(id).await?.filter(is_own) {
            Some(volume) => Ok(self.set_label(&volume, IMPORTING, None).await?.server == Some(server)),
            None => Ok(false),
        }
    }

    pub async fn discard_import(&self, id: &VolumeId, importer: &Holder) -> Result<()> {
        self.delete_if(id, |volume| volume.importer().as_ref() == Some(importer)).await
    }
}
