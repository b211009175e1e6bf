//! Lending a volume to stowage itself, for an export or an import. Its mounts are detached, so a kill leaves none.

use std::fs::File;
use std::sync::Arc;

use tokio::sync::broadcast::error::RecvError;

use super::disk::{self, Readiness};
use super::{Mounting, Node, repair};
use crate::host::filesystem::FsType;
use crate::host::mount::{Detached, FsOption, MountFlags};
use crate::host::{self, BlockDevice, Context};
use crate::volume::{Chore, Disk, Error, Result, Source, Turn, VolumeId, uninterrupted};

/// A borrower that misses a demand hears the orchestrator's retry.
pub(super) const DEMANDS_KEPT: usize = 64;

impl Node {
    /// Nothing else on this node gets the volume meanwhile. Fails as in use if a disk is so before or after `work`.
    pub async fn lend<T: Send + 'static>(
        self: Arc<Self>,
        Mounting { id, capability, details }: Mounting,
        work: impl FnOnce(&Source) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.volumes.turn(&id).await?;
        uninterrupted(turn, move || {
            let outcome = self.sources.open(&id, Some(&capability), &details).and_then(|source| {
                self.check_unused(&id, &source)?;
                let outcome = work(&source);
                self.check_unused(&id, &source).and(outcome)
            });
            if let Err(error) = self.sources.release(&id) {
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

    pub(super) async fn turn_for_workload(&self, id: &VolumeId) -> Result<Turn> {
        self.announce_demand(id);
        self.volumes.turn(id).await
    }

    fn check_unused(&self, id: &VolumeId, source: &Source) -> Result<()> {
        let Source::Disk(disk) = source else { return Ok(()) };
        let place = match self.mount_points(id)?.first() {
            Some(point) => format!("at {point:?}"),
            None if !comes_free(disk.device())? => "by a mount that this process cannot see".to_owned(),
            None => return Ok(()),
        };
        Err(Error::InUse { id: id.clone(), place })
    }
}

/// Gives `read` the root of the disk's filesystem, read-only. The kernel first replays a journal that a crash left.
pub fn read_filesystem<T>(id: &VolumeId, disk: &dyn Disk, read: impl FnOnce(&File, FsType) -> Result<T>) -> Result<T> {
    let is_unfinished = disk.is_due(Chore::Format)? || disk.is_due(Chore::Repair)?;
    let reason = "it holds no finished ext4, xfs or btrfs filesystem; mount it once, or export it with --format image";
    let kind = FsType::detect(disk.device().file())?.filter(|_| !is_unfinished);
    let kind = kind.ok_or_else(|| Error::Unsuitable { id: id.clone(), reason: reason.into() })?;
    repair::ensure_room_to_replay(disk, kind)?;
    let mount = Detached::filesystem(disk.device(), kind, &[FsOption { name: "ro".into(), value: None }])?;
    read(&mount.open_root()?, kind)
}

/// Gives `fill` the root of the disk's filesystem, which it makes if the disk is blank. Durable on return.
pub fn fill_filesystem(
    id: &VolumeId,
    disk: &dyn Disk,
    wanted: Option<FsType>,
    fill: impl FnOnce(&File) -> Result<()>,
) -> Result<()> {
    let use_mount = |mount: Detached| -> Result<()> {
        let root = mount.open_root()?;
        fill(&root)?;
        disk.owner().apply(&root)?;
        // An unmount reports no error.
        Ok(rustix::fs::syncfs(&root).doing(|| "flush the volume's filesystem".into())?)
    };
    let outcome = use_mount(disk::mount(id, disk, wanted, &MountFlags::default(), Readiness::Unknown)?);
    comes_free(disk.device())?;
    outcome.and_then(|()| Ok(disk.device().flush()?))
}

/// A tool that another call is starting may hold a copy of a mount's descriptor for a moment.
fn comes_free(device: &BlockDevice) -> Result<bool> {
    Ok(host::wait_briefly(|| Ok(!device.is_claimed()?))?)
}
