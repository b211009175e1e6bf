//! Passing a volume to a backup.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use super::{EntryKind, Key, OpenPool, Pool};
use crate::host::Progress;
use crate::host::lock::Sharing;
use crate::host::mount::Mount;
use crate::node::{Node, Scratch};
use crate::volume::{
    BackupError, CaptureTarget, Consistency, ContentSource, Context, Error, ErrorKind, Mutex, Result, Sink, Tearing,
    VolumeId,
};

/// The backups that keep an image from being copied, grown or deleted.
#[derive(Default)]
pub(super) struct Captures(Mutex<BTreeMap<Key, Arc<Progress>>>);

impl Captures {
    pub fn interrupt(&self, key: &Key) {
        self.0.lock().remove(key).inspect(|progress| progress.cancel());
    }
}

impl Pool {
    /// See [`BackupAccess::capture`](crate::volume::BackupAccess::capture).
    pub async fn capture(&self, node: &Arc<Node>, target: CaptureTarget, sink: Arc<dyn Sink>) -> Result<Consistency> {
        self.refuse_folder(&target.id)?;
        let (key, id) = (self.volume_key(&target.id)?, target.id.clone());
        if !self.read(move |root| Ok(root.volume(&id)?.record.kind.is_device())).await? {
            return self.capture_by_best_way(node, &key, target, sink).await;
        }
        let _reading = self.lock_for_reading(&key).await?;
        self.captures.0.lock().insert(key.clone(), sink.progress().clone());
        let outcome = self.capture_by_best_way(node, &key, target, sink).await;
        self.captures.0.lock().remove(&key);
        outcome
    }

    async fn capture_by_best_way(
        &self,
        node: &Arc<Node>,
        key: &Key,
        target: CaptureTarget,
        sink: Arc<dyn Sink>,
    ) -> Result<Consistency> {
        let (CaptureTarget { id, is_raw, prefers_copy, .. }, own_sink) = (target.clone(), sink.clone());
        let by_store = self.read(move |root| {
            let (volume, lock) = root.locked(&ContentSource::Volume(id))?;
            // It is read from under its encryption, so a backup needs no key and holds nothing in the clear.
            let is_raw = is_raw || volume.record.encrypted;
            let consistency = volume.store.capture(root, &volume, lock, is_raw, &*own_sink)?;
            Ok(consistency.ok_or_else(|| (root.freeze_mark(&volume.key), volume.record.encrypted)))
        });
        let (freeze_mark, is_encrypted) = match by_store.await? {
            Ok(consistency) => return Ok(consistency),
            Err(mark) => mark,
        };
        let through_copy = || {
            let (id, sink) = (target.id.clone(), sink.clone());
            self.read(move |root| root.capture_through_copy(id, is_raw, &*sink).map(|()| Consistency::OneInstant))
        };
        // Reading it in place holds its lock, and only a call on this node could ask for that back.
        let may_read_in_place = self.owner().is_some() && !prefers_copy && !is_encrypted;
        if may_read_in_place && self.stores.device().properties().copies_instantly {
            match through_copy().await {
                Err(error) if error.kind() == ErrorKind::Exhausted => {}
                outcome => return outcome,
            }
        }
        if may_read_in_place {
            let target = CaptureTarget { attachment: Some(Context::new()), ..target.clone() };
            match node.capture(target, Scratch { freeze_mark, note: None }, sink.clone()).await {
                Err(error) if matches!(BackupError::behind(&error), Some(BackupError::TooBusy(_))) => {
                    tracing::info!(volume = self.id(key), "too busy to be read in place, so its backup takes a copy");
                }
                outcome => return outcome.map(|()| Consistency::OneInstant),
            }
        }
        through_copy().await
    }
}

impl OpenPool<'_> {
    fn capture_through_copy(&self, id: VolumeId, is_raw: bool, sink: &dyn Sink) -> Result<()> {
        let is_in_raw_use = |mount: &Mount| self.pool.is_mount_of(&id, mount) && mount.is_device_file();
        let is_raw = is_raw || self.pool.namespace.mounts_covering(is_in_raw_use)?.iter().any(is_in_raw_use);
        let (key, instant) = (Key::random(EntryKind::Snapshots)?, SystemTime::now());
        let _lock = self.lock(&key, Sharing::Exclusive)?;
        let place = (&key, self.new_scratch(&key, "")?);
        let copy = match self.snapshot_into(place, None, &ContentSource::Volume(id), Tearing::Refuse, sink.progress()) {
            Err(Error::KeptChanging(id)) => return Err(BackupError::TooBusy(id).into()),
            other => other?,
        };
        let is_raw = is_raw || copy.record.is_block || copy.record.encrypted;
        copy.store.capture_copy(&copy, is_raw, instant, sink).and(self.clear_scratch(&key))
    }
}
