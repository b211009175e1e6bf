//! The pool as the node sees it.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use super::image::image_path;
use super::record::Kind;
use super::root::RESCUED;
use super::{Key, Pool, Shelf, wish};
use crate::host::mount::{Location, Mount};
use crate::host::{self, files, loop_device};
use crate::volume::{
    AccessMode, Capability, Condition, Details, Directory, Error, NodeTraits, Origin, Result, Source, Sources,
    Topology, VolumeId,
};

impl Pool {
    fn own_key(&self, id: &VolumeId) -> Result<Key> {
        match Key::from_id(Shelf::Volumes, id.as_str()) {
            Some((key, owner)) if owner.as_ref() == self.owner() => Ok(key),
            Some((_, Some(owner))) if self.owner().is_some() => {
                Err(Error::WrongNode { id: id.clone(), owner, here: self.gate.node.clone() })
            }
            _ => Err(Error::NoVolume(id.clone())),
        }
    }

    /// The widest access mode for many nodes that the volume was made with.
    pub fn mode_for_many_nodes(&self, id: &VolumeId) -> Result<Option<AccessMode>> {
        Ok(self.root()?.volume(id)?.record.many_nodes)
    }

    pub fn is_directory(&self, key: &Key) -> Result<bool> {
        Ok(files::exists(&self.root()?.join(key.path()).join(Kind::Directory.content()))?)
    }

    /// See [`Sources::shelter`]. The new path starts with `name`.
    pub fn shelter_named(&self, name: &str, stray: &Location) -> Result<PathBuf> {
        let root = self.root()?;
        for folder in super::root::FOLDERS {
            let own = Location::of(files::open_folder(&root.join(folder))?.as_fd())?;
            if own.contains(stray) || stray.contains(&own) {
                let problem = "it overlaps the pool; give the path that the volume was published at";
                return Err(Error::BadMountPoint { path: stray.path().to_owned(), problem });
            }
        }
        Ok(root.join(RESCUED).join(format!("{name}-{}", host::random_name()?)))
    }
}

impl Sources for Pool {
    fn traits(&self) -> NodeTraits {
        NodeTraits { stages: true, max_volumes: None }
    }

    fn topology(&self) -> Result<Option<Topology>> {
        Ok(self.owner().map(Topology::of_node))
    }

    fn open(&self, id: &VolumeId, capability: Option<&Capability>, _: &Details) -> Result<Source> {
        self.own_key(id)?;
        let root = self.root()?;
        let (volume, lock) = root.locked(&Origin::Volume(id.clone()))?;
        match capability
            .map_or(Ok(()), |capability| wish::check_capability(volume.record.kind, capability, self.owner().is_none()))
        {
            Err(Error::Unsupported(reason)) => return Err(Error::Unsuitable { id: id.clone(), reason }),
            other => other?,
        }
        Ok(match volume.record.kind {
            Kind::Image => Source::Disk(Box::new(root.attach(volume, lock)?)),
            Kind::Directory => {
                let folder = files::open_folder(&volume.content())?;
                Source::Directory(Directory {
                    folder,
                    size: volume.record.size,
                    is_foreign: false,
                    _lock: Box::new(lock),
                })
            }
        })
    }

    fn announce_mount(&self, id: &VolumeId, _: &Path, _: AccessMode, _: bool) -> Result<()> {
        self.scope().note_mount(&self.own_key(id)?)
    }

    fn is_mount_of(&self, id: &VolumeId, mount: &Mount) -> bool {
        // Whichever node the id names: this one may have had that name when it mounted.
        let Some((key, _)) = Key::from_id(Shelf::Volumes, id.as_str()) else { return false };
        let image = || mount.device_name().and_then(|name| loop_device::backing_file(&loop_device::base_of(name)));
        mount.root.path().ends_with(key.path().join(Kind::Directory.content()))
            || image().is_some_and(|image| image.ends_with(image_path(&key)))
    }

    fn release(&self, id: &VolumeId) -> Result<()> {
        let Ok(key) = self.own_key(id) else { return Ok(()) };
        self.scope().note_unmount(&key);
        self.release_image(&key)
    }

    fn condition(&self, id: &VolumeId) -> Result<Condition> {
        match self.root() {
            Ok(root) => Ok(root.inspect(id)?.condition),
            Err(error) => Ok(Condition::Abnormal(error.to_string())),
        }
    }

    fn is_responsive(&self) -> bool {
        self.open_folder().is_ok()
    }

    fn shelter(&self, id: &VolumeId, stray: &Location) -> Result<PathBuf> {
        let (key, _) = Key::from_id(Shelf::Volumes, id.as_str()).ok_or_else(|| Error::NoVolume(id.clone()))?;
        self.shelter_named(&key.to_string(), stray)
    }
}
