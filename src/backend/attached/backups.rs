//! A node's part in the backups of disks. The controller does the attaching.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;

use super::contents::fill;
use crate::node::{Node, Scratch};
use crate::volume::{BackupAccess, CaptureTarget, Consistency, Format, NewDisk, OpenVolume, Result, Sink, Writer};

const FOLDER: &str = "backups";

pub struct DiskAccess {
    node: Arc<Node>,
    folder: PathBuf,
}

impl DiskAccess {
    /// Also lets the writers go on that a killed process was holding.
    pub fn start(node: Arc<Node>, lasting_folder: &Path) -> Self {
        let folder = lasting_folder.join(FOLDER);
        if let Err(error) = node.recover_from_backups(&folder) {
            tracing::error!(%error, "cannot check that no backup has left a volume frozen");
        }
        Self { node, folder }
    }
}

#[async_trait]
impl BackupAccess for DiskAccess {
    async fn capture(&self, target: CaptureTarget, sink: Arc<dyn Sink>) -> Result<Consistency> {
        let scratch = Scratch::for_disk(&self.folder, &target.id);
        self.node.capture(target, scratch, sink).await.map(|()| Consistency::OneInstant)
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
