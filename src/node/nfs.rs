//! A node's mounts for [NFS](crate::nfs): those that workloads get, and the one that a server exports.

use std::path::Path;

use rustix::process::Pid;

use super::{MountPoint, Node};
use crate::host::filesystem;
use crate::host::mount::{self, Detached, Mount, MountFlags};
use crate::host::nfs::client;
use crate::volume::{Condition, Error, Result, VolumeId};

/// Where a mount is wanted.
#[derive(Clone)]
pub struct Destination {
    pub point: MountPoint,
    pub flags: MountFlags,
    pub step: Step,
}

#[derive(Clone, Copy)]
pub enum Step {
    Stage,
    /// With the process that must see the mount, if that is in sight.
    Publish(Option<Pid>),
}

/// Every method blocks, and none waits for an NFS server.
impl Destination {
    /// Whether it has the mount already. Any other mount there is an error.
    pub fn has(&self, server: &str) -> Result<bool> {
        let occupant = match self.point.mount()? {
            None => return Ok(false),
            Some(mount) if !client::is_mount_of(server, &mount) => "something else",
            Some(mount) if !self.flags.hold_for(&mount.options) => {
                "this volume, with other flags or read-only setting,"
            }
            Some(_) => return self.prove().map(|()| true),
        };
        Err(Error::PathTaken { path: self.point.path().to_owned(), occupant })
    }

    pub fn attach(&self, mount: Detached) -> Result<()> {
        let created = self.point.prepare(false)?;
        self.point.enter(|path| mount.attach(path, &self.flags))?;
        self.prove().inspect_err(|_| drop(self.point.enter(mount::detach))).map(|()| created.keep())
    }

    fn prove(&self) -> Result<()> {
        let Step::Publish(caller) = self.step else { return Ok(()) };
        let is_seen = self.point.enter(|path| mount::reaches(caller, path))?;
        is_seen.then_some(()).ok_or_else(|| Error::MountNotVisible(self.point.path().to_owned()))
    }
}

impl Node {
    /// A path that stowage has chosen itself.
    pub fn own_mount_point(&self, path: &Path) -> Result<MountPoint> {
        self.mount_point("the driver's own folder", &path.to_string_lossy())
    }

    /// A writer beside an NFS server would go behind its cache. This blocks.
    pub fn check_has_no_writer(&self, id: &VolumeId) -> Result<()> {
        let table = self.namespace.mounts()?;
        let writer = self.backend.mounts_of(id, &table).into_iter().find(|mount| mount.options.starts_with("rw"));
        let in_use =
            |mount: &Mount| Error::InUse { id: id.clone(), place: format!("by a direct mount at {:?}", mount.point) };
        writer.map(in_use).map_or(Ok(()), Err)
    }

    /// A mount of the volume that is staged at `point`, for a server to export. This blocks.
    pub fn copy_for_export(&self, id: &VolumeId, point: &MountPoint) -> Result<Detached> {
        // A file handle can name any file of its filesystem, so NFS cannot keep a client within a folder.
        if point.mount_of(&*self.backend, id)?.root.path() != Path::new("/") {
            let reason = "a directory cannot be served to other nodes; clone it with type=image".into();
            return Err(Error::Unsuitable { id: id.clone(), reason });
        }
        point.enter(Detached::copy_of)
    }

    /// Why the filesystem that is staged at `point` takes no more writes. This blocks.
    pub fn failure_of(&self, id: &VolumeId, point: &MountPoint) -> Result<Option<String>> {
        // A pool's condition also tells of troubles that a new mount would not mend.
        if self.features.attaches
            && let Ok(Condition::Abnormal(problem)) = self.backend.condition(id)
        {
            return Ok(Some(problem));
        }
        Ok(match point.mount()? {
            None => Some("it has been unmounted".into()),
            Some(mount) if mount.has_turned_read_only() => Some("its filesystem has turned read-only".into()),
            Some(_) => point.enter(|path| Result::Ok(filesystem::check_runs(path)))?.err().map(|it| it.to_string()),
        })
    }
}
