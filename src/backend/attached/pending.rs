//! The transfers of disks that have something to undo: an attachment, and perhaps an unfinished import.
//!
//! Each has a file on the node, locked by its process. The file only names the volume, so that a start with nothing to
//! undo costs no request. The holder that the backend has on record decides what is undone.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use backon::Retryable;

use crate::host::{self, Context, files};
use crate::http::backoff;
use crate::node::Node;
use crate::volume::{Error, HeldDisks, Holder, Release, Result, VolumeId, uninterrupted};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Journal {
    pub disks: Arc<dyn HeldDisks>,
    pub node: Arc<Node>,
    pub folder: PathBuf,
}

pub struct Pending {
    journal: Journal,
    holder: Holder,
    id: VolumeId,
    _lock: File,
}

pub fn new_holder() -> Result<Holder> {
    Ok(Holder::Transfer(host::random_name()?))
}

impl Journal {
    pub fn record(&self, holder: Holder, id: VolumeId) -> Result<Pending> {
        let path = self.folder.join(holder.to_string());
        files::make_private_folder(&self.folder)?;
        let lock = File::create(&path).and_then(|file| file.lock().map(|()| file));
        let _lock = lock.doing(|| format!("create {path:?}"))?;
        files::write(&path, id.as_str().as_bytes())?;
        files::sync(&self.folder)?;
        Ok(Pending { journal: self.clone(), holder, id, _lock })
    }

    pub fn settle_abandoned(&self) {
        let report = |error: Error| tracing::warn!(%error, "cannot read what an earlier transfer left");
        for name in files::names_if_any(&self.folder).map_err(|error| report(error.into())).unwrap_or_default() {
            if let Ok(Some(pending)) = self.adopt(&name).map_err(report) {
                tokio::spawn(pending.keep_trying(Release::Detach, Duration::ZERO));
            }
        }
    }

    /// `None` while the transfer's process runs.
    fn adopt(&self, name: &str) -> Result<Option<Pending>> {
        let (path, holder) = (self.folder.join(name), Holder::parse(name));
        let lock = File::open(&path).doing(|| format!("open {path:?}"))?;
        if !holder.is_transfer() || lock.try_lock().is_err() {
            return Ok(None);
        }
        let text = std::io::read_to_string(&lock).doing(|| format!("read {path:?}"))?;
        let Ok(id) = text.parse() else { return Ok(files::remove(&path).map(|()| None)?) };
        Ok(Some(Pending { journal: self.clone(), holder, id, _lock: lock }))
    }
}

impl Pending {
    /// Deletes the volume if this transfer's import of it has not finished, and lets go of its attachment, unless a
    /// workload has it mounted. Says whether the node still had the disk. After a failure it keeps trying in the
    /// background.
    pub async fn settle(self, how: Release) -> Result<bool> {
        let outcome = self.try_to_settle(how).await;
        if let Err(error) = &outcome {
            self.warn(error);
            tokio::spawn(self.keep_trying(how, FIRST_PAUSE));
        }
        outcome
    }

    async fn try_to_settle(&self, how: Release) -> Result<bool> {
        let (Journal { disks, folder, .. }, here) = (&self.journal, self.journal.node.id.clone());
        let how = if self.is_mounted().await? {
            // The disk holds a workload's data by now. Ending the import keeps a later one from deleting it.
            disks.finish_import(self.holder.clone(), self.id.clone(), here.clone()).await?;
            Release::Keep
        } else {
            disks.discard_import(self.holder.clone(), self.id.clone()).await?;
            how
        };
        let was_here = disks.release(self.holder.clone(), self.id.clone(), here, how).await?;
        files::remove(&folder.join(self.holder.to_string()))?;
        Ok(was_here)
    }

    async fn keep_trying(self, how: Release, delay: Duration) {
        tokio::time::sleep(delay).await;
        let retries = (|| self.try_to_settle(how)).retry(backoff(FIRST_PAUSE, LONGEST_PAUSE));
        if retries.notify(|error, _| self.warn(error)).await.is_ok() {
            tracing::info!(volume = %self.id, "cleared up after a transfer");
        }
    }

    fn warn(&self, error: &Error) {
        tracing::warn!(volume = %self.id, %error, "cannot clear up after a transfer; will try again");
    }

    /// Another driver may have given the disk to a workload, and would not have changed the record.
    async fn is_mounted(&self) -> Result<bool> {
        let (node, id) = (self.journal.node.clone(), self.id.clone());
        uninterrupted((), move || Ok(!node.mount_points(&id)?.is_empty())).await
    }
}
