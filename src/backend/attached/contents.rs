//! The data of disks, each of which is attached to this node for the length of its transfer.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::FutureExt;

use super::pending::{self, Journal};
use crate::host::filesystem::FsType;
use crate::host::tree::{self, Neighbours};
use crate::node::{Node, fill_filesystem};
use crate::volume::{
    Capability, Consistency, ContentSource, Contents, ControllerBackend, Error, Format, HeldDisks, KeyedLock,
    OpenVolume, ReadFn, Reader, Release, Result, TransferError, Volume, VolumeId, VolumeSpec, Writer,
};

pub struct DiskContents<C> {
    disks: Arc<C>,
    node: Arc<Node>,
    journal: Journal,
    /// Transfers of one disk take turns.
    locks: KeyedLock,
}

impl<C: ControllerBackend + HeldDisks + 'static> DiskContents<C> {
    /// Also clears up after the transfers of an earlier process that was killed.
    pub fn start(disks: Arc<C>, node: Arc<Node>, lasting_folder: &Path) -> Self {
        let journal = Journal { disks: disks.clone(), node: node.clone(), folder: lasting_folder.join("transfers") };
        journal.settle_abandoned();
        Self { disks, node, journal, locks: KeyedLock::default() }
    }

    /// A detach that fails does not fail the read, and is tried again.
    async fn attach_and_read(&self, id: &VolumeId, format: Format, read: ReadFn) -> Result<Consistency> {
        let volume = self.disks.get(id.clone()).await?;
        let (_guard, demand) = (self.locks.lock(id).await?, self.node.demand_for(id.clone()));
        let holder = pending::new_holder()?;
        let pending = self.journal.record(holder.clone(), id.clone())?;
        let outcome = match self.disks.attach_for(holder, id.clone(), self.node.id.clone(), format.capability()).await {
            Ok(context) => Ok(self.node.read(volume, context, format, read).await),
            Err(error) => Err(error),
        };
        let is_wanted =
            matches!(outcome, Ok(Err(Error::InUse { .. } | Error::Busy(_)))) || demand.now_or_never().is_some();
        let was_here = pending.settle(if is_wanted { Release::Keep } else { Release::Detach }).await;
        let outcome = outcome?;
        // If the disk had left this node, a workload on another may have been writing during the read.
        if matches!(was_here, Ok(false)) { Err(TransferError::Recalled(id.clone()).into()) } else { outcome }
    }
}

#[async_trait]
impl<C: ControllerBackend + HeldDisks + 'static> Contents for DiskContents<C> {
    async fn read(&self, source: ContentSource, format: Format, reader: Reader) -> Result<Consistency> {
        let ContentSource::Volume(id) = source else { return Err(TransferError::ClosedSnapshot.into()) };
        self.node.interrupting_on_demand(&id, reader.interrupt, self.attach_and_read(&id, format, reader.read)).await
    }

    /// A disk is visible as soon as it is created, so the backend lets nobody else attach it until it is filled.
    async fn write(&self, mut spec: VolumeSpec, format: Format, writer: Writer) -> Result<Volume> {
        let (Self { disks, node, .. }, name) = (self, spec.name.clone());
        let _guard = self.locks.lock(format!("{name:?}")).await?;
        let capability = spec.requirements.capabilities.first().cloned().unwrap_or_else(Capability::block);
        spec.placement.preferred.extend(node.topology().await?);
        let importer = pending::new_holder()?;
        let volume = disks.begin_import(importer.clone(), spec).await?.ok_or(TransferError::Exists(name.clone()))?;
        let pending = match self.journal.record(importer.clone(), volume.id.clone()) {
            Ok(pending) => pending,
            Err(error) => return disks.discard_import(importer, volume.id).await.and(Err(error)),
        };
        let (id, filesystem) = (volume.id.clone(), capability.filesystem());
        let fill = move |open: &OpenVolume| fill(&id, open, format, filesystem, writer);
        let outcome = async {
            let context =
                disks.attach_for(importer.clone(), volume.id.clone(), node.id.clone(), capability.clone()).await?;
            node.with_volume(volume.clone(), capability, context, fill).await?;
            let is_finished = disks.finish_import(importer, volume.id.clone(), node.id.clone()).await?;
            Result::Ok(is_finished.then_some(()).ok_or(TransferError::Superseded(name))?)
        };
        match (outcome.await, pending.settle(Release::Detach).await) {
            (Ok(()), _) => Ok(volume),
            (Err(cause), Ok(_)) => Err(cause),
            (Err(cause), Err(removal)) => {
                Err(TransferError::LeftBehind { id: volume.id, cause: cause.into(), removal: removal.into() }.into())
            }
        }
    }
}

pub fn fill(
    id: &VolumeId,
    open: &OpenVolume,
    format: Format,
    filesystem: Option<FsType>,
    writer: Writer,
) -> Result<()> {
    let OpenVolume::Disk(disk) = open else { return Err(Error::NotOffered("disks")) };
    let (Writer { write, size, cancel }, device) = (writer, disk.device());
    match format {
        Format::Files => fill_filesystem(id, &**disk, filesystem, write)?,
        Format::Image if device.size()? < size.0 => return Err(TransferError::SmallerThanImage(size).into()),
        Format::Image => {
            // A thick pool hands out whatever its last user left, where the image expects zeros.
            tree::clear(device.file(), size.0, || cancel.check())?;
            write(device.file(), Neighbours::None)?;
        }
    }
    cancel.check_before_commit()
}
