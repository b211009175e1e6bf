//! The labels by which stowage remembers who a volume is attached for, and that its import has not finished.

use backon::Retryable;
use serde_json::json;

use super::model::Volume;
use super::operations::{Operations, Rounds, is_transient};
use super::required;
use crate::volume::{Error, Holder, Result};

/// Its value is the importer.
pub const IMPORTING: &str = "stowage.csi/importing";
/// Its value is `<server>.<holder>`.
const HOLDER: &str = "stowage.csi/holder";

impl Volume {
    pub fn importer(&self) -> Option<Holder> {
        self.labels.get(IMPORTING).map(|text| Holder::parse(text))
    }

    pub fn is_import_of(&self, importer: &Holder) -> bool {
        self.importer().as_ref() == Some(importer)
    }

    /// The label is set before an attach and removed after a detach, so the volume may not be attached.
    pub fn holder_on(&self, server: u64) -> Option<Holder> {
        self.holder().filter(|(named, _)| *named == server).map(|(_, holder)| holder)
    }

    /// The recorded holder, and the server that it is on.
    pub fn holder(&self) -> Option<(u64, Holder)> {
        let (server, holder) = self.labels.get(HOLDER)?.split_once('.')?;
        Some((server.parse().ok()?, Holder::parse(holder)))
    }

    /// The server that has it attached, to serve it to others.
    pub fn exporter(&self) -> Option<u64> {
        self.server.filter(|server| self.holder_on(*server) == Some(Holder::Export))
    }

    pub fn check_not_exported(&self) -> Result<()> {
        let Some(server) = self.exporter() else { return Ok(()) };
        Err(Error::Exported { id: self.id.to_string().parse()?, node: server.to_string().parse()? })
    }

    pub fn is_attached_for_its_import(&self) -> bool {
        self.importer().is_some_and(|importer| self.server.and_then(|server| self.holder_on(server)) == Some(importer))
    }

    pub fn names_a_holder(&self) -> bool {
        self.labels.contains_key(HOLDER)
    }
}

impl Operations {
    pub async fn set_holder(&self, volume: &Volume, holder: Option<(u64, &Holder)>) -> Result<()> {
        self.set_label(volume, HOLDER, holder.map(|(server, holder)| format!("{server}.{holder}"))).await.map(drop)
    }

    /// The API replaces all labels at once, so `volume` must be fresh. Gives the volume as it is then.
    pub async fn set_label(&self, volume: &Volume, key: &str, value: Option<String>) -> Result<Volume> {
        let mut labels = volume.labels.clone();
        labels.remove(key);
        labels.extend(value.map(|value| (key.to_owned(), value)));
        let (path, body) = (format!("volumes/{}", volume.id), json!({ "labels": labels }));
        let reply = (|| self.api.put(&path, body.clone())).retry(Rounds::pauses()).when(is_transient).await?;
        Ok(required(reply.volume)?)
    }
}
