//! Lets the writers of a disk go on that a killed backup was holding.
//!
//! A backup notes the disk's devices before it holds them. Undoing that needs no backend, whose API may be down.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Node, writable_root};
use crate::host::device_mapper::{self, Mapping};
use crate::host::{self, BlockDevice, files, filesystem, machine};
use crate::volume::{Result, VolumeId, digest, uninterrupted};

const FROZEN: &str = "frozen";
/// How long the worker of a killed backup gets to close its snapshot.
const WORKER_EXIT: Duration = Duration::from_secs(20);

/// Where a backup may keep what it needs meanwhile.
pub struct Scratch {
    /// See [`super::Freezer::mark`].
    pub freeze_mark: PathBuf,
    /// The store of a passing snapshot goes beside it. A pool has none, since it takes snapshots and recovers by itself.
    pub note: Option<PathBuf>,
}

impl Scratch {
    pub fn for_disk(folder: &Path, id: &VolumeId) -> Self {
        let note = folder.join(digest(id.as_str()));
        Self { freeze_mark: note.with_extension(FROZEN), note: Some(note) }
    }

    /// `mounted` is what the workload uses, and `stored` what the backup reads.
    pub(super) fn note_devices(&self, id: &VolumeId, mounted: &BlockDevice, stored: &BlockDevice) -> Result<()> {
        let Some((path, folder)) = self.note.as_ref().and_then(|path| Some((path, path.parent()?))) else {
            return Ok(());
        };
        let (mounted, base) = (mounted.name().into(), device_mapper::under(stored.name()));
        let note = serde_json::to_vec(&Note { id: id.clone(), boot: machine::boot_id(), mounted, base })?;
        Ok(files::make_private_folder(folder).and_then(|()| files::write(path, &note))?)
    }
}

#[derive(Serialize, Deserialize)]
struct Note {
    id: VolumeId,
    /// After a reboot nothing is held, and the names are those of other devices.
    boot: Option<String>,
    mounted: String,
    /// The device under the mapping.
    base: Option<String>,
}

impl Note {
    /// One that is cut short was being written before anything was held.
    fn read(path: &Path) -> Result<Option<Self>> {
        Ok(files::read(path)?.and_then(|json| serde_json::from_slice(&json).ok()))
    }
}

impl Node {
    /// Each disk has a task of its own, so one that hangs does not keep the others waiting.
    pub fn recover_from_backups(self: &Arc<Self>, folder: &Path) -> Result<()> {
        for path in files::names_if_any(folder)?.iter().filter(|it| !it.ends_with(FROZEN)).map(|it| folder.join(it)) {
            let Some(Note { id, .. }) = Note::read(&path)? else {
                files::remove(&path)?;
                continue;
            };
            let (node, scratch) = (self.clone(), Scratch::for_disk(folder, &id));
            tokio::spawn(async move {
                // A call that has the lock may itself be waiting for the thaw.
                let guard = node.volumes.lock(&id).await.ok();
                if let Err(error) = uninterrupted(guard, move || node.undo_holding(&scratch)).await {
                    tracing::error!(volume = %id, %error, "cannot check that a volume is not frozen; run fsfreeze -u on it");
                }
            });
        }
        Ok(())
    }

    /// Leaves the noted devices as they are between backups, and removes the note.
    pub(super) fn undo_holding(&self, Scratch { freeze_mark, note: path }: &Scratch) -> Result<()> {
        let Some(path) = path else { return Ok(()) };
        if !files::exists(path)? {
            return Ok(());
        }
        if let Some(Note { id, mounted, base, .. }) = Note::read(path)?.filter(|note| note.boot == machine::boot_id()) {
            let base = base.filter(|base| device_mapper::over(base).is_some());
            let base = base.map(|base| BlockDevice::open_read_only(&base)).transpose()?;
            let mapping = base.as_ref().map(Mapping::find).transpose()?.flatten().zip(base);
            // A thaw writes, so it comes after the resume.
            mapping.iter().try_for_each(|(mapping, base)| mapping.reset(base))?;
            if files::exists(freeze_mark)?
                && host::block_device::size_of(&mounted).is_ok()
                && let Some(root) = writable_root(&BlockDevice::open_read_only(&mounted)?, &self.namespace)?
                && filesystem::thaw_unless_copying(&root)?
            {
                tracing::warn!(volume = %id, "thawed a volume that an interrupted backup left frozen");
            }
            if let Some((mapping, base)) = &mapping {
                host::wait_until(WORKER_EXIT, || Ok(!mapping.must_be_origin()?))?;
                mapping.reset(base)?;
            }
        }
        Ok(files::remove(freeze_mark).and_then(|()| files::remove(path))?)
    }
}
