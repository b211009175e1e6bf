//! A node's part in the backups of disks. The controller does the attaching.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;

use super::contents::fill;
use crate::host::device_mapper::{self, Mapping};
use crate::host::{BlockDevice, Namespace, files, filesystem};
use crate::node::{Node, Scratch, writable_root};
use crate::volume::{
    BackupAccess, CaptureTarget, Consistency, Format, NewDisk, OpenVolume, Result, Sink, VolumeId, Writer, digest,
    uninterrupted,
};

/// Has a file for each disk that a backup is reading, which names the disk, and beside it the mark of its freeze.
const FOLDER: &str = "backups";
const FROZEN: &str = "frozen";

pub struct DiskAccess {
    node: Arc<Node>,
    folder: PathBuf,
}

impl DiskAccess {
    /// Also lets the writers go on that a killed process was holding.
    pub fn start(node: Arc<Node>, lasting_folder: &Path, namespace: Namespace) -> Self {
        let access = Self { node, folder: lasting_folder.join(FOLDER) };
        let (node, folder) = (access.node.clone(), access.folder.clone());
        tokio::task::spawn_blocking(move || {
            for name in files::names_if_any(&folder).unwrap_or_default().iter().filter(|name| !name.ends_with(FROZEN)) {
                if let Err(error) = recover(&node, &folder.join(name), &namespace) {
                    tracing::error!(%error, "cannot check that a volume is not frozen; run fsfreeze -u on it");
                }
            }
        });
        access
    }
}

fn recover(node: &Node, note: &Path, namespace: &Namespace) -> Result<()> {
    let text = files::read(note)?.unwrap_or_default();
    let (id, mark) = (VolumeId::made(String::from_utf8_lossy(&text).into()), note.with_extension(FROZEN));
    if let Some(name) = node.mounted_device(&id)? {
        if let Some(base) = device_mapper::under(&name) {
            let base = BlockDevice::open_read_only(&base)?;
            Mapping::find(&base)?.map(|mapping| mapping.reset(&base)).transpose()?;
        }
        if files::exists(&mark)?
            && let Some(root) = writable_root(&BlockDevice::open_read_only(&name)?, namespace)?
            && filesystem::thaw_unless_copying(&root)?
        {
            tracing::warn!(volume = %id, "thawed a volume that an interrupted backup left frozen");
        }
    }
    Ok(files::remove(&mark).and_then(|()| files::remove(note))?)
}

#[async_trait]
impl BackupAccess for DiskAccess {
    async fn capture(&self, target: CaptureTarget, sink: Arc<dyn Sink>) -> Result<Consistency> {
        let (note, id) = (self.folder.join(digest(target.id.as_str())), target.id.clone());
        let scratch = Scratch { freeze_mark: note.with_extension(FROZEN), snapshot_folder: Some(self.folder.clone()) };
        let (folder, path) = (self.folder.clone(), note.clone());
        let write =
            move || files::make_private_folder(&folder).and_then(|()| files::write(&path, id.as_str().as_bytes()));
        uninterrupted((), move || Ok(write()?)).await?;
        let outcome = self.node.capture(target, scratch, sink).await;
        outcome.and(uninterrupted((), move || Ok(files::remove(&note)?)).await).map(|()| Consistency::OneInstant)
    }

    async fn fill(
        &self,
        NewDisk { volume, capability, attachment }: NewDisk,
        format: Format,
        writer: Writer,
    ) -> Result<()> {
        let (id, filesystem) = (volume.id.clone(), capability.filesystem());
        let work = move |open: &OpenVolume| fill(&id, open, format, filesystem, writer);
        self.node.with_volume(volume, capability, attachment, work).await
    }
}
