//! The pool as the node sees it.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use super::open::{FOLDERS, NAMESPACE_FOLDER, RESCUED};
use super::{EntryKind, Key, Pool, options, reserve, store};
use crate::host::mount::{Location, Mount, MountTable};
use crate::host::{self, Namespace, files};
use crate::node::PASSPHRASE;
use crate::volume::{
    AccessMode, Capability, Condition, ContentSource, Directory, Error, NodeContext, OpenVolume, Result, Size, VolumeId,
};

impl Pool {
    fn own_key(&self, id: &VolumeId) -> Result<Key> {
        match self.volume_key(id) {
            Err(Error::NotAPeer(owner)) => Err(Error::WrongNode { id: id.clone(), owner, here: self.node().clone() }),
            other => other,
        }
    }

    /// The widest access mode for many nodes that the volume was made with.
    pub fn mode_for_many_nodes(&self, key: &Key) -> Result<Option<AccessMode>> {
        Ok(self.root()?.read(key)?.and_then(|volume| volume.record.many_nodes))
    }

    /// Whether the volume's data survives being mounted on two nodes at once.
    pub fn allows_many_nodes(&self, key: &Key) -> Result<bool> {
        // The record may be damaged, so this goes by the data that is there.
        let names = files::names_if_any(&self.root()?.join(key.path()))?;
        let mut kinds = self.stores.all().map(|store| store.properties());
        Ok(kinds.any(|kind| kind.allows_many_nodes && names.iter().any(|name| name == kind.content_name)))
    }

    /// The volumes that are mounted on this node, each with the mount points that other nodes must be told of.
    pub fn mounted(&self, table: &MountTable) -> Result<BTreeMap<Key, Vec<PathBuf>>> {
        let (root, mut mounted) = (self.root()?, BTreeMap::new());
        for store in self.stores.all() {
            mounted.extend(store.mounted(&root, table)?);
        }
        Ok(mounted)
    }

    /// Frees the volume's devices, unless a mount uses them. It works without the pool's filesystem.
    pub fn release_devices(&self, key: &Key) -> Result<()> {
        self.stores.all().try_for_each(|store| store.release(self, key))
    }
}

pub fn locate(folder: &Path) -> Result<Location> {
    Ok(Location::of(files::open_folder(folder)?.as_fd())?)
}

/// A path at which the folder, or anything in it, is mounted.
pub fn mount_inside(folder: &Path, namespace: &Namespace) -> Result<Option<PathBuf>> {
    let folder = locate(folder)?;
    let table = namespace.mounts_covering(folder.may_contain())?;
    Ok(table.iter().find(|mount| folder.contains(&mount.root)).map(|mount| mount.point.clone()))
}

/// See [`NodeBackend`](crate::volume::NodeBackend), which [`Pools`](super::Pools) implements with these.
impl Pool {
    pub(super) fn open(
        &self,
        id: &VolumeId,
        capability: Option<&Capability>,
        context: &NodeContext,
    ) -> Result<OpenVolume> {
        if let Some(existing) = self.folder(id) {
            let (folder, size, cache_time) = (existing.open(self)?, Size::default(), self.cache_time());
            capability.map_or(Ok(()), |capability| existing.check(capability))?;
            let directory = Directory { folder, size, is_foreign: true, cache_time, _lock: Box::new(()) };
            return Ok(OpenVolume::Directory(directory));
        }
        self.own_key(id)?;
        let root = self.root()?;
        let (volume, lock) = root.locked(&ContentSource::Volume(id.clone()))?;
        root.check_may_mount(&volume.key)?;
        if let Some(reason) = root.why_superseded(&volume)? {
            return Err(Error::Unsuitable { id: id.clone(), reason });
        }
        // The topology of a local volume keeps all its readers on this node.
        let is_shared = self.owner().is_none();
        let admits_readers = !is_shared || volume.record.many_nodes == Some(AccessMode::ClusterReaders);
        match capability.map(|it| options::check_capability(volume.store, it, is_shared, admits_readers)) {
            Some(Err(Error::Unsupported(reason))) => Err(Error::Unsuitable { id: id.clone(), reason }),
            Some(Err(other)) => Err(other),
            Some(Ok(())) | None => match volume.store.open(&root, volume.clone(), lock)? {
                OpenVolume::Disk(disk) => {
                    root.decrypt(&volume, disk, context.secrets.get(PASSPHRASE)).map(OpenVolume::Disk)
                }
                directory => Ok(directory),
            },
        }
    }

    pub(super) fn announce_mount(&self, id: &VolumeId, point: &Path, mode: AccessMode, for_writer: bool) -> Result<()> {
        let Ok(key) = self.own_key(id) else { return Ok(()) };
        self.scope().note_mount(self, &key, point, mode, for_writer)
    }

    pub(super) fn is_mount_of(&self, id: &VolumeId, mount: &Mount) -> bool {
        match self.folder(id) {
            Some(folder) => folder.is_shown_by(mount),
            // The node in the id is ignored, since this node may have had that name when it mounted the volume.
            None => {
                Key::from_id(EntryKind::Volumes, id.as_str()).is_some_and(|(key, _)| store::is_mount_of(&key, mount))
            }
        }
    }

    pub(super) fn release(&self, id: &VolumeId) -> Result<()> {
        self.own_key(id).map_or(Ok(()), |key| self.marker_check.scope.clone().note_unmount(self, key))
    }

    pub(super) fn condition(&self, id: &VolumeId) -> Result<Condition> {
        let condition = match self.root() {
            Ok(root) => root.inspect(id)?.condition,
            // An existing folder is known only by looking at it.
            Err(error) if self.folder(id).is_some() => return Err(error),
            Err(error) => Condition::Abnormal(error.to_string()),
        };
        let Some(key) = self.own_key(id).ok().filter(|_| condition == Condition::Healthy) else { return Ok(condition) };
        let problem = match self.scope().takeover(&key)? {
            None if self.owner().is_none() => {
                let root = self.root()?;
                self.stores.all().find_map(|store| store.failure(&root, &key).transpose()).transpose()?
            }
            takeover => takeover.map(|error| error.to_string()),
        };
        Ok(problem.map_or(condition, Condition::Abnormal))
    }

    pub(super) fn unenforced_size(&self, id: &VolumeId) -> Option<Size> {
        let volume = self.root().and_then(|root| root.volume(id)).ok()?;
        (!volume.store.is_limited(&volume)).then_some(volume.record.size)
    }

    pub(super) fn rescue_path(&self, id: &VolumeId, stray: &Location) -> Result<PathBuf> {
        let key = Key::from_id(EntryKind::Volumes, id.as_str()).map(|(key, _)| key.to_string());
        let name = key.or(self.folder(id).map(|_| "folder".into())).ok_or_else(|| Error::NoVolume(id.clone()))?;
        let root = self.root()?;
        self.check_is_apart_from(stray)?;
        Ok(root.join(RESCUED).join(format!("{name}-{}", host::random_name()?)))
    }

    /// A pool that cannot be opened has nothing in sight.
    pub(super) fn check_is_apart_from(&self, stray: &Location) -> Result<()> {
        let Ok(root) = self.root() else { return Ok(()) };
        for folder in FOLDERS {
            let own = locate(&root.join(folder))?;
            if own.contains(stray) || stray.contains(&own) {
                let problem = "it overlaps the pool; give the path that the volume was published at";
                return Err(Error::BadMountPoint { path: stray.path().to_owned(), problem });
            }
        }
        Ok(())
    }

    pub(super) fn with_namespace_folder(&self, id: &VolumeId, work: &mut dyn FnMut(&Path) -> Result<()>) -> Result<()> {
        let Ok(key) = self.own_key(id) else { return Ok(()) };
        let root = self.root()?;
        files::revalidate(&root.join(EntryKind::Volumes.folder()));
        let entry = root.join(key.path());
        if !files::exists(&entry)? {
            return Ok(());
        }
        files::revalidate(&entry);
        reserve::spend_if_full(&root.folder, || work(&entry.join(NAMESPACE_FOLDER)))
    }
}
