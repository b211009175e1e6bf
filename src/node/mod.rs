//! Stage, publish, expand and stats, for every backend.
//!
//! Calls take their locks in one order: target path, staging path, volume. Unmounting needs only the path's lock and
//! nothing from the backend, so it finishes even when the storage has gone.

mod capture;
mod direct;
mod disk;
mod encryption;
mod formatting;
mod freezer;
mod freezing;
mod mount_point;
mod mounting;
mod nfs;
mod passing;
mod recovery;
mod repair;
mod rescue;
mod unmounting;
mod usage;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use capture::{LiveFiles, capture_copy};
pub use direct::{fill_filesystem, read_files};
pub use encryption::{Decrypted, Encryption, PASSPHRASE};
pub use freezer::{Freeze, Freezer, writable_root};
use futures_util::future::OptionFuture;
pub use mount_point::MountPoint;
use mounting::Mounter;
pub use nfs::{Destination, Step};
pub use passing::{is_unwritten_during, prepare_snapshot, snapshot_budget};
pub use recovery::Scratch;
use rustix::process::Pid;
use tokio::sync::broadcast;
use usage::Meters;

use crate::host::loop_device::LoopDevice;
use crate::host::mount::Mount;
use crate::host::space::Space;
use crate::host::{Namespace, block_device, filesystem};
use crate::volume::{
    Capability, Condition, Error, Features, KeyedLock, NodeBackend, NodeContext, NodeId, OpenVolume, Result, Size,
    SizeRange, Topology, VolumeId, uninterrupted,
};

/// A volume, and how it is to be mounted.
pub struct Mounting {
    pub id: VolumeId,
    pub capability: Capability,
    pub context: NodeContext,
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
    /// `None` when the storage cannot be asked, or a large directory has yet to be measured.
    pub content: Option<Content>,
    pub condition: Condition,
    /// The storage or the filesystem fails to answer at all.
    pub is_inaccessible: bool,
}

pub enum Content {
    Filesystem(Space),
    Raw(Size),
}

type Unmount = fn(&dyn NodeBackend, &VolumeId, &MountPoint) -> Result<()>;

pub struct Node {
    pub id: NodeId,
    pub features: Features,
    backend: Arc<dyn NodeBackend>,
    namespace: Namespace,
    paths: KeyedLock,
    volumes: Arc<KeyedLock>,
    meters: Arc<Meters>,
    /// Announces each volume that a workload asks for.
    demand: broadcast::Sender<VolumeId>,
}

impl Node {
    pub fn new(id: NodeId, features: Features, backend: Arc<dyn NodeBackend>, namespace: Namespace) -> Arc<Self> {
        let demand = broadcast::Sender::new(direct::DEMANDS_KEPT);
        let (paths, volumes, meters) = Default::default();
        Self { id, features, backend, namespace, paths, volumes, meters, demand }.into()
    }

    /// `field` names the path in an error.
    pub fn mount_point(&self, field: &'static str, path: &str) -> Result<MountPoint> {
        MountPoint::parse(field, path, &self.namespace)
    }

    /// Where the volume is staged or published on this node. This blocks.
    pub fn mount_points(&self, id: &VolumeId) -> Result<Vec<PathBuf>> {
        let table = self.namespace.mounts()?;
        Ok(self.backend.mounts_of(id, &table).into_iter().map(|mount| mount.point.clone()).collect())
    }

    /// See [`NodeBackend::with_namespace_folder`]. This blocks.
    pub fn with_namespace_folder<T>(&self, id: &VolumeId, work: impl Fn(&Path) -> Result<T>) -> Result<Option<T>> {
        let mut outcome = None;
        self.backend.with_namespace_folder(id, &mut |folder| work(folder).map(|value| outcome = Some(value)))?;
        Ok(outcome)
    }

    pub async fn topology(&self) -> Result<Option<Topology>> {
        let backend = self.backend.clone();
        uninterrupted((), move || backend.topology()).await
    }

    pub async fn stage(&self, request: Mounting, staging: MountPoint) -> Result<()> {
        let guards = (self.paths.lock(&staging).await?, self.lock_for_workload(&request.id).await?);
        let backend = self.backend.clone();
        uninterrupted(guards, move || Mounter::with(&*backend, &request, |mounter| mounter.stage(&staging))).await
    }

    /// Succeeds only if the caller can see the mount. Stages the volume if need be, as after a reboot.
    pub async fn publish(&self, mut request: Publish) -> Result<()> {
        request.group = request.group.filter(|_| self.features.applies_mount_group);
        let guards = (
            self.paths.lock(&request.target).await?,
            OptionFuture::from(request.staging.as_ref().map(|staging| self.paths.lock(staging))).await.transpose()?,
            self.lock_for_workload(&request.mounting.id).await?,
        );
        let backend = self.backend.clone();
        uninterrupted(guards, move || Mounter::with(&*backend, &request.mounting, |mounter| mounter.publish(&request)))
            .await
    }

    /// Mounts that are still published go on working.
    pub async fn unstage(&self, id: VolumeId, staging: MountPoint) -> Result<()> {
        self.unmount(id, staging, unmounting::unstage).await
    }

    /// Removes the target, and never a file in it.
    pub async fn unpublish(&self, id: VolumeId, target: MountPoint) -> Result<()> {
        self.unmount(id, target, unmounting::unpublish).await
    }

    /// The volume is nearly always free, and is then released without a second trip to a blocking thread.
    async fn unmount(&self, id: VolumeId, point: MountPoint, unmount: Unmount) -> Result<()> {
        let path_guard = self.paths.lock(&point).await?;
        let (backend, volumes, volume) = (self.backend.clone(), self.volumes.clone(), id.clone());
        let meters = self.meters.clone();
        let work = move || {
            let unmounted = unmount(&*backend, &volume, &point);
            meters.forget(&volume, &point);
            unmounted?;
            drop(path_guard);
            volumes.try_lock(&volume).map(|_guard| backend.release(&volume)).transpose()
        };
        match uninterrupted((), work).await? {
            Some(()) => Ok(()),
            None => self.release(id).await,
        }
    }

    /// A call that holds the volume's lock may be stuck on lost storage. The unmount has succeeded, so a timeout is no
    /// error: the next unmount or the deletion releases the volume. It is an error if the backend attaches volumes,
    /// because a detach comes next.
    async fn release(&self, id: VolumeId) -> Result<()> {
        let guard = match self.lock_for_workload(&id).await {
            Err(_) if !self.features.attaches => return Ok(()),
            other => other?,
        };
        let backend = self.backend.clone();
        uninterrupted(guard, move || backend.release(&id)).await
    }

    pub async fn expand(
        &self,
        id: VolumeId,
        path: MountPoint,
        size: SizeRange,
        capability: Option<Capability>,
        context: NodeContext,
    ) -> Result<Size> {
        let guard = self.lock_for_workload(&id).await?;
        let backend = self.backend.clone();
        uninterrupted(guard, move || {
            let mount = path.mount_of(&*backend, &id)?;
            let open = backend.open_mounted(&id, capability.as_ref(), &context).map_err(|error| match error {
                // The CSI specification wants a different status code here than for staging.
                Error::Unsuitable { .. } => Error::Unsupported(error.to_string()),
                other => other,
            });
            match open? {
                OpenVolume::Directory(directory) => reached(directory.size, size),
                OpenVolume::Disk(disk) => {
                    disk.refresh_size()?;
                    let reached = reached(disk.capacity()?, size)?;
                    if mount.is_device_file() {
                        LoopDevice::refresh_view(disk.device())?;
                    } else {
                        disk::grow_mounted(&id, &*disk, mount.filesystem.parse()?, &path.namespace.mounts()?)?;
                    }
                    Ok(reached)
                }
            }
        })
        .await
    }

    pub async fn stats(&self, id: VolumeId, path: MountPoint) -> Result<Stats> {
        let (backend, meters) = (self.backend.clone(), self.meters.clone());
        uninterrupted((), move || {
            let mount = path.mount_of(&*backend, &id)?;
            let inaccessible = |condition| Ok(Stats { content: None, condition, is_inaccessible: true });
            let condition = match backend.condition(&id) {
                Ok(Condition::Healthy) => match path.enter(|_| Result::Ok(condition_of(&mount)))? {
                    Condition::Healthy => freezing::condition(&path, &mount),
                    abnormal => abnormal,
                },
                Ok(condition) if backend.is_responsive(&id) => condition,
                Ok(condition) => return inaccessible(condition),
                Err(error) => return inaccessible(Condition::Abnormal(error.to_string())),
            };
            let content = match mount.kernel_device_name().filter(|_| mount.is_device_file()) {
                Some(name) => Content::Raw(Size(block_device::size_of(&name)?)),
                None => match path.enter(Space::at) {
                    Ok(space) => Content::Filesystem(space),
                    Err(_) if condition != Condition::Healthy => return inaccessible(condition),
                    Err(error) => return inaccessible(Condition::Abnormal(error.to_string())),
                },
            };
            let (Content::Filesystem(pool), Some(size)) = (&content, backend.unenforced_size(&id)) else {
                return Ok(Stats { content: Some(content), condition, is_inaccessible: false });
            };
            let Some(used) = meters.read(&id, &path, || path.mount_of(&*backend, &id).map(drop))? else {
                return Ok(Stats { content: None, condition, is_inaccessible: false });
            };
            let condition = if condition == Condition::Healthy { usage::condition_of(used, size) } else { condition };
            let content = Some(Content::Filesystem(usage::space_of(used, size, pool)));
            Ok(Stats { content, condition, is_inaccessible: false })
        })
        .await
    }

    /// The stats at the first of `paths` that the volume is mounted at. With none, as after a mount that failed, it
    /// gives what the backend knows.
    pub async fn health(&self, id: VolumeId, paths: Vec<MountPoint>) -> Result<Stats> {
        for path in paths {
            match self.stats(id.clone(), path).await {
                Err(Error::NotMountedAt { .. }) => {}
                outcome => return outcome,
            }
        }
        let backend = self.backend.clone();
        uninterrupted((), move || {
            let condition = backend.condition(&id)?;
            let is_inaccessible = condition != Condition::Healthy && !backend.is_responsive(&id);
            Ok(Stats { content: None, condition, is_inaccessible })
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
    } else if let Err(error) = filesystem::check_runs(&mount.point) {
        Condition::Abnormal(format!("the filesystem has failed: {error}; look for disk errors in the kernel log"))
    } else if !mount.is_device_file() && filesystem::recorded_errors(&mount.point) > 0 {
        let problem =
            "the filesystem has met errors; look for their cause in the kernel log, then restart the workload";
        Condition::Abnormal(problem.into())
    } else {
        Condition::Healthy
    }
}
