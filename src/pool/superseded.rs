//! A volume on a node that was given up as lost and has come back, whose place a restored one has taken.
//!
//! It may hold what was written after the last backup, so it is kept. The file `superseded`, beside its record, names
//! the node of the other.

use super::{Entry, Key, OpenPool, Pool};
use crate::host::files;
use crate::volume::{NodeLabel, Result, VolumeId};

pub(super) const MARK: &str = "superseded";

impl Pool {
    pub async fn is_superseded(&self, key: Key) -> Result<bool> {
        self.read(move |root| root.is_superseded(&key)).await
    }

    pub async fn supersede(&self, id: VolumeId, by: NodeLabel) -> Result<()> {
        self.change(id.to_string(), move |root| {
            Ok(files::replace(&root.volume(&id)?.folder.join(MARK), by.as_str().as_bytes())?)
        })
        .await
    }
}

impl OpenPool<'_> {
    pub(super) fn is_superseded(&self, key: &Key) -> Result<bool> {
        Ok(files::exists(&self.join(key.path()).join(MARK))?)
    }

    pub(super) fn why_superseded(&self, volume: &Entry) -> Result<Option<String>> {
        let Some(node) = self.pool.owner().map_or(Ok(None), |_| files::read(&volume.folder.join(MARK)))? else {
            return Ok(None);
        };
        Ok(Some(format!(
            "it was restored on node {} while this one was lost, so this copy is kept and never mounted; read it through \
             `stowage volume create NAME --from-volume {}`, or delete it",
            String::from_utf8_lossy(&node),
            volume.id
        )))
    }
}
