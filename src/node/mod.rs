//! Stage, publish, expand and stats, for every backend.
//!
//! Calls take their turns in one order: target path, staging path, volume. Unmounting needs only the path's turn and
//! nothing from the backend, so it ends even when the storage has gone.

mod disk;
mod formatting;
mod lending;
mod mount_point;
mod mounting;
mod repair;
mod rescue;
mod unmounting;

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::OptionFuture;
pub use lending::{fill_filesystem, read_filesystem};
pub use mount_point::MountPoint;
use mounting::Mounter;
use rustix::process::Pid;
use tokio::sync::broadcast;

use crate::host::loop_device::LoopDevice;
use crate::host::mount::Mount;
use crate::host::space::Space;
use crate::host::{Namespace, block_device, filesystem};
use crate::volume::{
    Capability, Condition, Details, Error, NodeTraits, Queues, Result, Size, SizeRange, Source, Sources, Topology,
    VolumeId, uninterrupted,
};

/// A volume, and how it is to be mounted.
pub struct Mounting {
    pub id: VolumeId,
    pub capability: Capability,
    pub details: Details,
}

pub struct Publish {
    pub mounting: Mounting,
    /// `None` for a backend that does not stage.
    pub staging: Option<MountPoint>,
    pub target: MountPoint,
    pub read_only: bool,
    /// The group that the workload must be able to write as.
    pub group: Option<u32>,
    /// `None` when the caller runs outside our PID namespace.
    pub caller: Option<Pid>,
}

pub struct Stats {
    /// `None` when the storage cannot be asked.
    pub content: Option<Content>,
    pub condition: Condition,
}

pub enum Content {
    Filesystem(Space),
    Raw(Size),
}

type Unmount = fn(&dyn Sources, &VolumeId, &MountPoint) -> Result<()>;

pub struct Node {
    sources: Arc<dyn Sources>,
    namespace: Namespace,
    paths: Queues,
    volumes: Arc<Queues>,
    /// Tells of each volume that a workload asks for.
    demand: broadcast::Sender<VolumeId>,
}

impl Node {
    pub fn new(sources: Arc<dyn Sources>, namespace: Namespace) -> Self {
        let demand = broadcast::Sender::new(lending::DEMANDS_KEPT);
        Self { sources, namespace, paths: Queues::default(), volumes: Arc::default(), demand }
    }

    /// `field` names the path in an error.
    pub fn mount_point(&self, field: &'static str, path: &str) -> Result<MountPoint> {
        MountPoint::parse(field, path, &self.namespace)
    }

    pub fn traits(&self) -> NodeTraits {
        self.sources.traits()
    }

    pub fn applies_mount_group(&self) -> bool {
        self.sources.applies_mount_group()
    }

    /// Where the volume is staged or published on this node. This blocks.
    pub fn mount_points(&self, id: &VolumeId) -> Result<Vec<PathBuf>> {
        let table = self.namespace.mounts()?;
        Ok(self.sources.mounts_of(id, &table).into_iter().map(|mount| mount.point.clone()).collect())
    }

    pub async fn topology(&self) -> Result<Option<Topology>> {
        let sources = self.sources.clone();
        uninterrupted((), move || sources.topology()).await
    }

    pub async fn stage(&self, request: Mounting, staging: MountPoint) -> Result<()> {
        let turns = (self.paths.turn(&staging).await?, self.turn_for_workload(&request.id).await?);
        let sources = self.sources.clone();
        uninterrupted(turns, move || Mounter::with(&*sources, &request, |mounter| mounter.stage(&staging))).await
    }

    /// Succeeds only if the caller can see the mount. Stages the volume if need be, as after a reboot.
    pub async fn publish(&self, request: Publish) -> Result<()> {
        let turns = (
            self.paths.turn(&request.target).await?,
            OptionFuture::from(request.staging.as_ref().map(|staging| self.paths.turn(staging))).await.transpose()?,
            self.turn_for_workload(&request.mounting.id).await?,
        );
        let sources = self.sources.clone();
        uninterrupted(turns, move || Mounter::with(&*sources, &request.mounting, |mounter| mounter.publish(&request)))
            .await
    }

    /// Mounts that are still published go on working.
    pub async fn unstage(&self, id: VolumeId, staging: MountPoint) -> Result<()> {
        self.take_away(id, staging, unmounting::unstage).await
    }

    /// Removes the target, and never a file in it.
    pub async fn unpublish(&self, id: VolumeId, target: MountPoint) -> Result<()> {
        self.take_away(id, target, unmounting::unpublish).await
    }

    /// The volume is nearly always free, and is then released without a second trip to a blocking thread.
    async fn take_away(&self, id: VolumeId, point: MountPoint, unmount: Unmount) -> Result<()> {
        let path_turn = self.paths.turn(&point).await?;
        let (sources, volumes, volume) = (self.sources.clone(), self.volumes.clone(), id.clone());
        let work = move || {
            unmount(&*sources, &volume, &point)?;
            drop(path_turn);
            volumes.turn_if_free(&volume).map(|_turn| sources.release(&volume)).transpose()
        };
        match uninterrupted((), work).await? {
            Some(()) => Ok(()),
            None => self.release(id).await,
        }
    }

    /// If another call has the volume it may be stuck on lost storage, and the unmount has succeeded regardless.
    /// What stays attached is released by the next unmount or by the volume's deletion. Without staging there is no
    /// next unmount, but a detach.
    async fn release(&self, id: VolumeId) -> Result<()> {
        let turn = match self.volumes.turn(&id).await {
            Err(_) if self.traits().stages => return Ok(()),
            other => other?,
        };
        let sources = self.sources.clone();
        uninterrupted(turn, move || sources.release(&id)).await
    }

    pub async fn expand(
        &self,
        id: VolumeId,
        path: MountPoint,
        size: SizeRange,
        capability: Option<Capability>,
        details: Details,
    ) -> Result<Size> {
        let turn = self.volumes.turn(&id).await?;
        let sources = self.sources.clone();
        uninterrupted(turn, move || {
            let mount = path.mount_of(&*sources, &id)?;
            let source = sources.open_mounted(&id, capability.as_ref(), &details).map_err(|error| match error {
                // The specification has another code for this here than at stage.
                Error::Unsuitable { .. } => Error::Unsupported(error.to_string()),
                other => other,
            });
            match source? {
                Source::Directory(directory) => reached(directory.size, size),
                Source::Disk(disk) => {
                    disk.refresh_size()?;
                    let reached = reached(disk.capacity()?, size)?;
                    if mount.is_device_file() {
                        LoopDevice::refresh_view(disk.device())?;
                    } else {
                        disk::grow_mounted(&id, &*disk, mount.filesystem.parse()?, &path.table()?)?;
                    }
                    Ok(reached)
                }
            }
        })
        .await
    }

    pub async fn stats(&self, id: VolumeId, path: MountPoint) -> Result<Stats> {
        let sources = self.sources.clone();
        uninterrupted((), move || {
            let mount = path.mount_of(&*sources, &id)?;
            let condition = match sources.condition(&id) {
                Ok(Condition::Healthy) => path.visit(|_| Result::Ok(condition_of(&mount)))?,
                Ok(condition) if sources.is_responsive() => condition,
                Ok(condition) => return Ok(Stats { content: None, condition }),
                Err(error) => return Ok(Stats { content: None, condition: Condition::Abnormal(error.to_string()) }),
            };
            let content = match mount.kernel_device_name().filter(|_| mount.is_device_file()) {
                Some(name) => Content::Raw(Size(block_device::size_of(&name)?)),
                None => match path.visit(Space::at) {
                    Ok(space) => Content::Filesystem(space),
                    Err(error) if condition == Condition::Healthy => {
                        return Ok(Stats { content: None, condition: Condition::Abnormal(error.to_string()) });
                    }
                    Err(_) => return Ok(Stats { content: None, condition }),
                },
            };
            Ok(Stats { content: Some(content), condition })
        })
        .await
    }
}

fn reached(size: Size, wanted: SizeRange) -> Result<Size> {
    match wanted.required() {
        Some(required) if required > size => Err(Error::NotExpanded { size, required }),
        _ => Ok(size),
    }
}

fn condition_of(mount: &Mount) -> Condition {
    if mount.has_turned_read_only() {
        Condition::Abnormal("the filesystem has turned read-only; look for disk errors in the kernel log".into())
    } else if let Err(error) = mount.point.metadata() {
        Condition::Abnormal(format!("the filesystem has failed: {error}; look for disk errors in the kernel log"))
    } else if !mount.is_device_file() && filesystem::recorded_errors(&mount.point) > 0 {
        let problem =
            "the filesystem has met errors; look for their cause in the kernel log, then restart the workload";
        Condition::Abnormal(problem.into())
    } else {
        Condition::Healthy
    }
}
