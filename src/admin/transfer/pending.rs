//! The transfers of disks that have something to undo: an attachment, and perhaps an unfinished import.
//!
//! Each has a file on the node, which its process keeps locked. The file only says where to look, so that a start costs
//! no request. What is undone is decided by the holder that the backend has on record.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::Transfers;
use crate::admin::Admin;
use crate::host::{self, Context, files};
use crate::volume::{Error, HeldDisks, Holder, NodeId, Release, Result, VolumeId, uninterrupted};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

pub struct Pending {
    admin: Arc<Admin>,
    pub holder: Holder,
    pub id: VolumeId,
    path: PathBuf,
    _lock: File,
}

pub fn new_holder() -> Result<Holder> {
    Ok(Holder::Transfer(host::random_name()?))
}

/// The backend, and the node that this process is.
pub fn disks(admin: &Admin) -> Result<(&dyn HeldDisks, NodeId)> {
    admin.volumes()?.held_disks().zip(admin.info.node.clone()).ok_or(Error::NotOffered("disks"))
}

impl Pending {
    pub fn record(Transfers { admin, folder, .. }: &Transfers, holder: Holder, id: VolumeId) -> Result<Self> {
        let path = folder.join(holder.to_string());
        files::make_private_folder(folder)?;
        let lock = File::create(&path).and_then(|file| file.lock().map(|()| file));
        let _lock = lock.doing(|| format!("create {path:?}"))?;
        files::write(&path, id.as_str().as_bytes())?;
        files::sync(folder)?;
        Ok(Self { admin: admin.clone(), holder, id, path, _lock })
    }

    /// `None` while its process runs.
    fn adopt(admin: &Arc<Admin>, folder: &Path, name: &str) -> Result<Option<Self>> {
        let path = folder.join(name);
        let lock = File::open(&path).doing(|| format!("open {path:?}"))?;
        let holder = Holder::parse(name);
        if !holder.is_transfer() || lock.try_lock().is_err() {
            return Ok(None);
        }
        let text = std::io::read_to_string(&lock).doing(|| format!("read {path:?}"))?;
        let Ok(id) = text.parse() else { return Ok(files::remove(&path).map(|()| None)?) };
        Ok(Some(Self { admin: admin.clone(), holder, id, path, _lock: lock }))
    }

    /// Deletes the volume if this transfer's import of it has not finished, and lets go of its attachment, unless a
    /// workload has it mounted. Says whether the node still had the disk. After a failure it keeps trying in the
    /// background.
    pub async fn settle(self, how: Release) -> Result<bool> {
        let outcome = self.try_to_settle(how).await;
        if let Err(error) = &outcome {
            tracing::warn!(volume = %self.id, %error, "cannot clear up after a transfer; will try again");
            tokio::spawn(self.keep_trying(how, FIRST_PAUSE));
        }
        outcome
    }

    async fn try_to_settle(&self, how: Release) -> Result<bool> {
        let (disks, here) = disks(&self.admin)?;
        let how = if self.is_mounted().await? {
            // The workload's data is on it by now. Without the mark of an import, nothing clears it later either.
            disks.finish_import(self.holder.clone(), self.id.clone(), here.clone()).await?;
            Release::Keep
        } else {
            disks.discard_import(self.holder.clone(), self.id.clone()).await?;
            how
        };
        let was_here = disks.release(self.holder.clone(), self.id.clone(), here, how).await?;
        files::remove(&self.path)?;
        Ok(was_here)
    }

    async fn keep_trying(self, how: Release, mut pause: Duration) {
        loop {
            tokio::time::sleep(pause).await;
            pause = (pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            match self.try_to_settle(how).await {
                Ok(_) => return tracing::info!(volume = %self.id, "cleared up after a transfer"),
                Err(error) => {
                    tracing::warn!(volume = %self.id, %error, "cannot clear up after a transfer; will try again")
                }
            }
        }
    }

    /// Another driver may have given the disk to a workload, and would not have changed the record.
    async fn is_mounted(&self) -> Result<bool> {
        let (Some(node), id) = (self.admin.node.clone(), self.id.clone()) else { return Ok(false) };
        uninterrupted((), move || Ok(!node.mount_points(&id)?.is_empty())).await
    }
}

pub fn settle_abandoned(admin: &Arc<Admin>, folder: &Path) {
    if disks(admin).is_err() || !folder.is_dir() {
        return;
    }
    let report = |error: Error| tracing::warn!(%error, "cannot read what an earlier transfer left");
    for name in files::names_in(folder).map_err(|error| report(error.into())).unwrap_or_default() {
        if let Ok(Some(pending)) = Pending::adopt(admin, folder, &name).map_err(report) {
            tokio::spawn(pending.keep_trying(Release::Detach, Duration::ZERO));
        }
    }
}
