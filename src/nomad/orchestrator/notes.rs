//! What must outlast a plugin while a volume is deregistered, kept in a Nomad variable.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Session;
use super::specification::Specification;
use crate::nomad::api::{Call, Result};
use crate::nomad::error::Error;
use crate::volume::{VolumeId, digest};

/// Whoever may write here can have volumes registered, so it lies beside the plugins' secrets.
pub const FOLDER: [&str; 4] = ["var", "nomad", "jobs", "stowage-moves"];

/// Another release may read it, so a field may be added, with a default, and none renamed.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Note {
    /// As they are to be once the move has ended.
    pub registrations: Vec<Specification>,
    /// The id of the client that the workload was stopped on.
    pub client: Option<String>,
    /// Whether stowage has made that client ineligible, and has yet to undo it.
    pub has_closed_client: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Variable {
    items: Items,
}

#[derive(Deserialize)]
struct Items {
    note: String,
}

impl Note {
    pub fn keep(&mut self, it: Specification) {
        self.registrations.retain(|kept| kept.label() != it.label());
        self.registrations.push(it);
    }
}

impl Session<'_> {
    pub(super) async fn read_note(&self, volume: &VolumeId) -> Result<Option<Note>> {
        let doing = format!("read its note on the move of {volume}");
        let call = self.on_note(volume, |path| Call::get(&doing, path));
        let Some(Variable { items }) = self.api.find(call).await? else { return Ok(None) };
        serde_json::from_str(&items.note).map_err(|_| Error::Api { doing, cause: "the variable is damaged".into() })
    }

    pub(super) async fn write_note(&self, volume: &VolumeId, note: &Note) -> Result<()> {
        let body = json!({"Items": {"volume": volume, "note": json!(note).to_string()}});
        self.api.run(self.on_note(volume, |path| Call::put(format!("note the move of {volume}"), path, body))).await
    }

    pub(super) async fn remove_note(&self, volume: &VolumeId) -> Result<()> {
        let doing = format!("remove its note on the move of {volume}");
        self.api.run(self.on_note(volume, |path| Call::delete(doing, path))).await
    }

    /// A volume has one note, whichever node its id names.
    fn on_note(&self, volume: &VolumeId, call: impl FnOnce(&[&str]) -> Call) -> Call {
        let key = volume.as_str().split('@').next().unwrap_or_default();
        let name = digest(&format!("{} {key}", self.task.plugin_id()));
        call(&[&FOLDER[..], &[&name]].concat()).within(&self.task.namespace)
    }
}
