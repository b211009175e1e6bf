//! A volume that is being imported. It is built as any other, and marked as finished only once it is filled.

use super::cluster::Cluster;
use super::create::completion;
use super::ids::Address;
use super::model::{Definition, Progress, property};
use super::request::CreateRequest;
use crate::volume::{Holder, Result, Volume};

impl Cluster {
    /// `create` starts afresh only where stowage itself began, and would resume or answer with anything else.
    pub async fn begin_import(&self, request: &CreateRequest) -> Result<Option<Volume>> {
        let existing = self.api.definition(&request.resource).await?;
        let is_scrap = |found: &Definition| found.progress() == Progress::Unborn && found.begun_from().is_some();
        if existing.as_ref().is_some_and(|found| found.has_volumes() && !is_scrap(found)) {
            return Ok(None);
        }
        self.create_over(request, existing).await.map(Some)
    }

    pub async fn finish_import(&self, address: &Address, importer: &Holder) -> Result<bool> {
        if !self.is_import_of(address, importer).await? {
            return Ok(false);
        }
        self.api.set_properties(&address.resource, [completion()].into(), &[property::UNFINISHED]).await?;
        Ok(true)
    }

    pub async fn discard_import(&self, address: &Address, importer: &Holder) -> Result<()> {
        if self.is_import_of(address, importer).await? { self.delete(address).await } else { Ok(()) }
    }

    async fn is_import_of(&self, address: &Address, importer: &Holder) -> Result<bool> {
        Ok(self.api.definition(&address.resource).await?.and_then(|found| found.importer()).as_ref() == Some(importer))
    }
}
