//! Mounting a volume at a path. The mount table is the only record of it.

use std::os::fd::AsFd;

use super::disk::Readiness;
use super::mount_point::{MountPoint, NewPaths};
use super::{Mounting, Publish, disk};
use crate::host::mount::{self, Detached, Location, Mount, MountFlags, MountTable};
use crate::host::tree;
use crate::volume::{AccessMode, Capability, Directory, Disk, Error, NodeBackend, OpenVolume, Result, VolumeId};

/// An open volume, and the way that a request wants it mounted.
pub struct Mounter<'a> {
    backend: &'a dyn NodeBackend,
    id: &'a VolumeId,
    capability: Capability,
    data: Data,
}

enum Data {
    Directory(Directory, Location),
    Disk(Box<dyn Disk>),
}

impl Data {
    fn of(open: OpenVolume) -> Result<Self> {
        Ok(match open {
            OpenVolume::Directory(directory) => {
                let place = Location::of(directory.folder.as_fd())?;
                Self::Directory(directory, place)
            }
            OpenVolume::Disk(disk) => Self::Disk(disk),
        })
    }

    fn is_directory(&self) -> bool {
        matches!(self, Self::Directory(..))
    }
}

/// A mount that this call made.
struct NewMount {
    point: MountPoint,
    created: NewPaths,
}

impl NewMount {
    fn undo(self) {
        if let Err(error) = self.point.enter(mount::unmount) {
            tracing::error!(%error, "cannot undo a mount");
        }
    }
}

impl<'a> Mounter<'a> {
    /// Releases the volume again if `work` fails and leaves it unmounted.
    pub fn with(
        backend: &'a dyn NodeBackend,
        request: &'a Mounting,
        work: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        let Mounting { id, capability, context } = request;
        let capability = backend.complete(id, capability, context)?;
        let data = Data::of(backend.open(id, Some(&capability), context)?)?;
        let result = work(&Self { backend, id, capability, data });
        if result.is_err()
            && let Err(error) = backend.release(id)
        {
            tracing::error!(%error, "cannot release a volume after a failed mount");
        }
        result
    }

    pub fn stage(&self, staging: &MountPoint) -> Result<()> {
        let flags = self.capability.flags();
        match self.staged(staging)? {
            Some(mount) => self.check_same(staging, &mount, &flags),
            None => self.stage_anew(staging).map(|made| made.created.keep()),
        }
    }

    pub fn publish(&self, request: &Publish) -> Result<()> {
        let Publish { staging, target, caller, .. } = request;
        let flags = self.capability.flags().read_only_if(request.read_only);
        let prove = || match target.enter(|path| mount::reaches(*caller, path))? {
            true => Ok(()),
            false => Err(Error::MountNotVisible(target.path().to_owned())),
        };
        if let Some(mount) = target.mount()? {
            return self.check_same(target, &mount, &flags).and_then(|()| prove());
        }

        let mut made = Vec::new();
        let mut publish = || {
            let staged = staging.as_ref().map(|staging| self.staged(staging)).transpose()?.flatten();
            self.check_sole_writer(target, staged.as_ref())?;
            if let (Some(staging), None) = (staging, staged) {
                made.push(self.stage_anew(staging)?);
            }
            made.push(self.mount(target, &flags, Some(request))?);
            prove()
        };
        let result = publish();
        for made in made.into_iter().rev() {
            if result.is_ok() { made.created.keep() } else { made.undo() }
        }
        result
    }

    fn apply_group(&self, mount: &Detached, group: Option<u32>) -> Result<()> {
        let is_foreign = matches!(&self.data, Data::Directory(directory, _) if directory.is_foreign);
        let Some(group) = group.filter(|_| !is_foreign) else { return Ok(()) };
        let refused = tree::share_with_group(mount.open_root()?.as_fd(), group)?;
        // The kubelet also ignores such failures, and the workload may well be able to write.
        if refused > 0 {
            tracing::warn!(volume = %self.id, group, refused, "cannot give all files to the group; is root squashed?");
        }
        Ok(())
    }

    /// The volume's mount at the staging path. Anything else there is an error.
    fn staged(&self, staging: &MountPoint) -> Result<Option<Mount>> {
        match staging.mount_of_either_form()? {
            // The pool's filesystem has been mounted again since staging, and this mount is of the old one.
            Some(mount)
                if !self.shows(&mount) && self.data.is_directory() && self.backend.is_mount_of(self.id, &mount) =>
            {
                staging.enter(mount::unmount).map(|()| None)
            }
            Some(mount) if !self.shows(&mount) => Err(taken(staging, "something else")),
            found => Ok(found),
        }
    }

    fn stage_anew(&self, staging: &MountPoint) -> Result<NewMount> {
        let capability = &self.capability;
        let point = if capability.is_block() { staging.device_file() } else { staging.clone() };
        self.mount(&point, &capability.flags(), None)
    }

    /// Always mounts the volume itself and never the staging path, so a bare staging folder cannot be published by
    /// mistake. `publish` is `None` when staging.
    fn mount(&self, point: &MountPoint, flags: &MountFlags, publish: Option<&Publish>) -> Result<NewMount> {
        let Self { id, capability, .. } = self;
        let writer = publish.filter(|_| !flags.is_read_only());
        let is_staged = publish.is_some_and(|request| request.staging.is_some());
        let created = point.prepare(capability.is_block())?;
        self.backend.announce_mount(id, point.path(), capability.mode, writer.is_some())?;
        let detached = match &self.data {
            Data::Directory(directory, _) => Detached::bind(directory.folder.as_fd())?,
            Data::Disk(disk) => {
                let others = self.own_mounts(point)?;
                self.check_one_form(&others)?;
                let readiness = if is_staged {
                    Readiness::Staged
                } else if others.iter().any(|mount| self.shows(mount)) {
                    Readiness::Unknown
                } else {
                    Readiness::Unused
                };
                if capability.is_block() {
                    disk::mount_raw(&**disk, flags)?
                } else {
                    disk::mount(id, &**disk, capability.filesystem(), flags, readiness)?
                }
            }
        };
        if let (Data::Disk(disk), Some(_)) = (&self.data, writer)
            && let Some(command) = disk.xfs_command()
        {
            command.run(&detached.open_root()?)?;
        }
        // This may outlast the caller's timeout. It comes first, so a retry that finds the mount need not repeat it.
        self.apply_group(&detached, writer.and_then(|request| request.group))?;
        point.enter(|path| detached.attach(path, flags))?;
        Ok(NewMount { point: point.clone(), created })
    }

    /// Whether the mount exposes this volume, or a part of it.
    fn shows(&self, mount: &Mount) -> bool {
        match &self.data {
            Data::Directory(_, place) => place.contains(&mount.root),
            Data::Disk(disk) => mount.shows_device(disk.device().name()),
        }
    }

    /// A table with at least the mounts that show this volume, in the namespace of `point`.
    fn own_mounts(&self, point: &MountPoint) -> Result<MountTable> {
        Ok(match &self.data {
            Data::Disk(disk) => {
                let device = disk.device().name();
                point.namespace.mounts_covering(|mount| mount.shows_device(device))?
            }
            Data::Directory(_, place) => point.namespace.mounts_covering(place.may_contain())?,
        })
    }

    fn check_same(&self, point: &MountPoint, mount: &Mount, flags: &MountFlags) -> Result<()> {
        let capability = &self.capability;
        let filesystem = capability.filesystem().filter(|_| !self.data.is_directory());
        if !self.shows(mount) {
            Err(taken(point, "something else"))
        } else if mount.is_device_file() != capability.is_block() {
            Err(taken(point, "this volume, with another access type,"))
        } else if filesystem.is_some_and(|wanted| mount.filesystem.parse().ok() != Some(wanted)) {
            Err(taken(point, "this volume, with another filesystem,"))
        } else if !flags.hold_for(&mount.options) {
            Err(taken(point, "this volume, with other flags or read-only setting,"))
        } else {
            Ok(())
        }
    }

    /// Raw writes under a mounted filesystem would corrupt it.
    fn check_one_form(&self, table: &MountTable) -> Result<()> {
        let is_block = self.capability.is_block();
        match table.iter().find(|mount| self.shows(mount) && mount.is_device_file() != is_block) {
            Some(other) => Err(self.in_use("with the other access type", other)),
            None => Ok(()),
        }
    }

    fn check_sole_writer(&self, target: &MountPoint, staged: Option<&Mount>) -> Result<()> {
        if self.capability.mode != AccessMode::SoleWriter {
            return Ok(());
        }
        let table = self.own_mounts(target)?;
        let staging = staged.and_then(|mount| table.covered_by(mount));
        match table.iter().find(|mount| self.shows(mount) && table.covered_by(mount) != staging) {
            Some(other) => Err(self.in_use("by the single writer that its access mode allows,", other)),
            None => Ok(()),
        }
    }

    fn in_use(&self, how: &str, mount: &Mount) -> Error {
        Error::InUse { id: self.id.clone(), place: format!("{how} at {:?}", mount.point) }
    }
}

fn taken(point: &MountPoint, occupant: &'static str) -> Error {
    Error::PathTaken { path: point.path().to_owned(), occupant }
}
