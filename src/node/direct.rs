//! Stowage's own use of a volume, for an export or an import. Its mounts are detached, so a kill leaves none.

use std::fs;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::oneshot;

use super::disk::{self, Readiness, wait_until_free};
use super::{Node, repair};
use crate::host::filesystem::FsType;
use crate::host::mount::{Detached, MountFlags};
use crate::host::tree::{self, Neighbours};
use crate::host::{Context, files};
use crate::volume::{
    self, Capability, Consistency, Data, Disk, Error, Format, Guard, NodeContext, OpenVolume, PendingStep, ReadFn,
    Result, Size, TransferError, Volume, VolumeId, WriteFn, uninterrupted,
};

/// A transfer that falls behind and misses a demand is interrupted by the orchestrator's retry.
pub(super) const DEMANDS_KEPT: usize = 64;

impl Node {
    pub async fn read(
        self: &Arc<Self>,
        volume: Volume,
        publish_context: volume::Context,
        format: Format,
        read: ReadFn,
    ) -> Result<Consistency> {
        let (id, size) = (volume.id.clone(), volume.size);
        let work = move |open: &OpenVolume| read_volume(&id, open, size, format, read);
        self.with_volume(volume, format.capability(), publish_context, work).await
    }

    /// Runs `work` to its end, and sends on `interrupt` if a workload asks for the volume meanwhile.
    pub async fn interrupting_on_demand<T>(
        &self,
        id: &VolumeId,
        interrupt: oneshot::Sender<TransferError>,
        work: impl Future<Output = T>,
    ) -> T {
        let (demand, mut work) = (self.demand_for(id.clone()), std::pin::pin!(work));
        tokio::select! {
            outcome = &mut work => return outcome,
            () = demand => drop(interrupt.send(TransferError::Recalled(id.clone()))),
        }
        work.await
    }

    /// Runs `work` with the volume locked on this node. Fails if a disk is in use before or after `work`.
    pub async fn with_volume<T: Send + 'static>(
        self: &Arc<Self>,
        Volume { id, context: volume_context, .. }: Volume,
        capability: Capability,
        publish_context: volume::Context,
        work: impl FnOnce(&OpenVolume) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (node, guard) = (self.clone(), self.volumes.lock(&id).await?);
        let context = NodeContext { volume_context, publish_context, ..NodeContext::default() };
        uninterrupted(guard, move || {
            let outcome = node.backend.open(&id, Some(&capability), &context).and_then(|open| {
                node.check_unused(&id, &open)?;
                let outcome = work(&open);
                node.check_unused(&id, &open).and(outcome)
            });
            if let Err(error) = node.backend.release(&id) {
                tracing::error!(volume = %id, %error, "left a volume's device set up");
            }
            outcome
        })
        .await
    }

    /// Completes when a workload next asks for the volume.
    pub fn demand_for(&self, id: VolumeId) -> impl Future<Output = ()> + Send + use<> {
        let mut demands = self.demand.subscribe();
        async move {
            loop {
                match demands.recv().await {
                    Ok(wanted) if wanted == id => return,
                    Ok(_) | Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => std::future::pending().await,
                }
            }
        }
    }

    pub fn announce_demand(&self, id: &VolumeId) {
        // This fails while nobody listens.
        let _ = self.demand.send(id.clone());
    }

    pub(super) async fn lock_for_workload(&self, id: &VolumeId) -> Result<Guard> {
        self.announce_demand(id);
        self.volumes.lock(id).await
    }

    fn check_unused(&self, id: &VolumeId, open: &OpenVolume) -> Result<()> {
        let OpenVolume::Disk(disk) = open else { return Ok(()) };
        let place = match self.mount_points(id)?.first() {
            Some(point) => format!("at {point:?}"),
            None if !wait_until_free(disk.device())? => "by a mount that this process cannot see".to_owned(),
            None => return Ok(()),
        };
        Err(Error::InUse { id: id.clone(), place })
    }
}

fn read_volume(id: &VolumeId, volume: &OpenVolume, size: Size, format: Format, read: ReadFn) -> Result<Consistency> {
    let copy = |file: &fs::File| file.try_clone().doing(|| format!("open volume {id} again"));
    let data = |file, filesystem| Data { file, size, filesystem, is_ciphertext: false };
    match (volume, format) {
        (OpenVolume::Directory(directory), _) => {
            read_files(&data(copy(&directory.folder)?, None), read, directory.cache_time)
        }
        (OpenVolume::Disk(disk), Format::Files) => {
            let (mount, kind) = mount_read_only(id, &**disk)?;
            read_files(&data(mount.open_root()?, Some(kind)), read, Duration::ZERO)
        }
        (OpenVolume::Disk(disk), Format::Image) => {
            let (device, before) = (disk.device(), disk.device().changes()?);
            read(&data(copy(device.file())?, FsType::detect(device.file())?))?;
            device.flush()?;
            Ok(Consistency::of(device.changes()? == before))
        }
    }
}

/// `cache_time` is how long another node's write may take to show on this one.
pub fn read_files(root: &Data, read: ReadFn, cache_time: Duration) -> Result<Consistency> {
    let seen = read(root)?;
    std::thread::sleep(cache_time);
    Ok(Consistency::of(seen == Some(tree::fingerprint(root.file.as_fd())?)))
}

/// The kernel first replays a journal that a crash left.
fn mount_read_only(id: &VolumeId, disk: &dyn Disk) -> Result<(Detached, FsType)> {
    let is_unfinished = disk.is_due(PendingStep::Format)? || disk.is_due(PendingStep::Repair)?;
    let reason = "it holds no finished ext4, xfs or btrfs filesystem; mount it once, or export it with --format image";
    let kind = FsType::detect(disk.device().file())?.filter(|_| !is_unfinished);
    let kind = kind.ok_or_else(|| Error::Unsuitable { id: id.clone(), reason: reason.into() })?;
    disk::renew_identity_if_due(disk)?;
    repair::ensure_room_to_replay(disk, kind)?;
    Ok((repair::mount_read_only(disk.device(), kind)?, kind))
}

/// Gives `write` the root of the disk's filesystem, which it makes if the disk is blank. Durable on return.
pub fn fill_filesystem(id: &VolumeId, disk: &dyn Disk, wanted: Option<FsType>, write: WriteFn) -> Result<()> {
    let use_mount = |mount: Detached| -> Result<()> {
        let root = mount.open_root()?;
        let mut entries = fs::read_dir(files::path_through(&root)).doing(|| "list the new volume".into())?;
        if entries.any(|entry| !entry.is_ok_and(|entry| entry.file_name() == "lost+found")) {
            return Err(TransferError::NotEmpty(id.clone()).into());
        }
        match write(&root, Neighbours::None) {
            Err(Error::Host(error)) if error.errno() == Some(Errno::NOSPC) => {
                return Err(TransferError::Overflow(disk.capacity()?).into());
            }
            other => other?,
        }
        disk.owner().apply(&root)?;
        // An unmount reports no error.
        Ok(files::sync_filesystem(&root)?)
    };
    let outcome = use_mount(disk::mount(id, disk, wanted, &MountFlags::default(), Readiness::Unknown)?);
    wait_until_free(disk.device())?;
    outcome.and_then(|()| Ok(disk.device().flush()?))
}
