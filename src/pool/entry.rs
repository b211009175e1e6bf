//! The folder of one volume or snapshot.

use std::fs;
use std::path::PathBuf;

use super::store::Store;
use super::{Key, Record};
use crate::host::{self, Context};
use crate::volume::{Error, Result, VolumeId};

#[derive(Clone)]
pub struct Entry {
    pub key: Key,
    pub id: String,
    pub folder: PathBuf,
    pub record: Record,
    pub store: &'static dyn Store,
}

impl Entry {
    pub fn volume_id(&self) -> Result<VolumeId> {
        self.id.parse()
    }

    pub fn content(&self) -> PathBuf {
        self.folder.join(self.store.properties().content_name)
    }

    /// Fails if the data is missing or cut short. It is never made anew: an empty volume would hide the loss.
    pub fn check_content(&self) -> Result<()> {
        let name = self.store.properties().content_name;
        let problem = match fs::symlink_metadata(self.content()) {
            Ok(found) => self.store.inspect(self, &found)?,
            Err(cause) if host::is_lost_server(&cause) => return Ok(Err(cause).doing(|| format!("read {}", self.id))?),
            Err(cause) => Some(format!("its {name} cannot be read ({cause})")),
        };
        let damaged = |problem| Err(Error::Damaged { id: self.id.clone(), problem, folder: self.folder.clone() });
        problem.map_or(Ok(()), damaged)
    }

    /// The record, with the filesystem that the data holds in place of the one that was asked for.
    pub fn record_as_found(&self) -> Result<Record> {
        Ok(Record { filesystem: self.store.filesystem(self)?.or(self.record.filesystem), ..self.record.clone() })
    }
}
