//! Creating, expanding and deleting. Each of these takes the locks it needs and is safe to repeat.

use std::fs::{self, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::time::SystemTime;

use super::copy::Tearing;
use super::entry::Entry;
use super::record::{self, Kind, Record};
use super::root::{RECORD, Root};
use super::wish::{self, Wish};
use super::{Key, Shelf};
use crate::host::lock::Sharing;
use crate::host::mount::Location;
use crate::host::{Context, files, filesystem};
use crate::volume::{Chore, Error, Origin, Result, Size, SizeRange, SnapshotSpec, VolumeId, VolumeSpec};

impl Root<'_> {
    pub fn volume(&self, id: &VolumeId) -> Result<Entry> {
        self.find(Shelf::Volumes, id.as_str())?.ok_or_else(|| Error::NoVolume(id.clone()))
    }

    pub fn find(&self, shelf: Shelf, id: &str) -> Result<Option<Entry>> {
        Ok(self.pool.key(shelf, id)?.map(|key| self.read(&key)).transpose()?.flatten())
    }

    /// Reads an entry that cannot then change until the guard is dropped.
    pub fn locked(&self, origin: &Origin) -> Result<(Entry, impl Send + use<>)> {
        let (shelf, id, sharing) = match origin {
            Origin::Volume(id) => (Shelf::Volumes, id.as_str(), Sharing::Exclusive),
            Origin::Snapshot(id) => (Shelf::Snapshots, id.as_str(), Sharing::Shared),
        };
        let missing = origin.clone().missing();
        let Some(Entry { key, .. }) = self.find(shelf, id)? else { return Err(missing) };
        let lock = self.lock(&key, sharing)?;
        let entry = self.read(&key)?.ok_or(missing)?;
        entry.check_content()?;
        Ok((entry, lock))
    }

    pub fn create_volume(&self, key: &Key, spec: &VolumeSpec, wish: &Wish) -> Result<Entry> {
        let _lock = self.lock(key, Sharing::Exclusive)?;
        let excluded = self.pool.owner().filter(|owner| !spec.placement.allows(owner));
        if let Some(existing) = self.read(key)? {
            let elsewhere = excluded.map(|_| "topology");
            return match wish.difference(spec, &existing.record)?.or(elsewhere) {
                Some(difference) => Err(Error::NameTaken { name: spec.name.clone(), difference }),
                None => settled(existing),
            };
        }
        let source = spec.origin.as_ref().map(|origin| self.locked(origin)).transpose()?;
        let source = source.as_ref().map(|(entry, _lock)| entry);
        let record = wish.record(spec, source.map(Entry::record_as_found).transpose()?.as_ref())?;
        if let Some(owner) = excluded {
            return Err(Error::NoSuchPlace(owner.to_string()));
        }
        self.admit(&record, spec)?;
        let fill = |draft: &Entry| match source {
            Some(source) => self.copy(source, draft, Tearing::Refuse),
            None => make_empty(draft),
        };
        self.add(key, record, fill, |draft| finish_volume(draft, source.is_none(), wish))
    }

    /// Fails if the pool cannot take this new volume.
    pub fn admit(&self, record: &Record, spec: &VolumeSpec) -> Result<()> {
        if record.kind == Kind::Image {
            self.check_images_work()?;
        }
        // A directory's size is only a label, so the default one is no reason to refuse it.
        let unsized_directory = record.kind == Kind::Directory && spec.size.required().is_none();
        self.ensure_room(if unsized_directory { Size(1 << 20) } else { record.size })
    }

    pub fn create_snapshot(&self, key: &Key, spec: &SnapshotSpec, tearing: Tearing) -> Result<Entry> {
        let origin = Origin::Volume(spec.source.clone());
        let _lock = self.lock(key, Sharing::Exclusive)?;
        match self.read(key)? {
            Some(existing) if existing.record.origin.as_ref() == Some(&origin) => return settled(existing),
            Some(_) => return Err(Error::NameTaken { name: spec.name.clone(), difference: "source" }),
            None => {}
        }
        let (source, _source_lock) = self.locked(&origin)?;
        let (name, origin, created) = (spec.name.clone(), Some(origin), SystemTime::now());
        let record = Record { name, origin, created, preallocate: false, ..source.record.clone() };
        self.add(key, record, |draft| self.copy(&source, draft, tearing), |_| Ok(()))
    }

    pub fn expand(&self, id: &VolumeId, range: SizeRange) -> Result<Entry> {
        let (mut volume, _lock) = self.locked(&Origin::Volume(id.clone()))?;
        let size = wish::expanded_size(&volume.record, range)?;
        if size == volume.record.size {
            files::sync(&volume.folder)?;
            return Ok(volume);
        }
        self.ensure_room(Size(size.0 - volume.record.size.0))?;
        volume.record.size = size;
        // The image first: one that is longer than its record says is sound, and one that is shorter is not.
        if volume.record.kind == Kind::Image {
            volume.extend(&volume.open_image()?)?;
        }
        files::replace(&volume.folder.join(RECORD), &record::encode(&volume.record)?)?;
        Ok(volume)
    }

    pub fn delete_volume(&self, key: &Key, id: &VolumeId) -> Result<()> {
        let _lock = self.lock(key, Sharing::Exclusive)?;
        if self.holds(key)?
            && let Some(place) = self.place_of_use(key)?
        {
            return Err(Error::InUse { id: id.clone(), place });
        }
        self.discard(key)
    }

    pub fn delete_snapshot(&self, key: &Key) -> Result<()> {
        let _lock = self.lock(key, Sharing::Exclusive)?;
        self.holds(key)?;
        self.discard(key)
    }

    /// A damaged entry can be deleted, but one that a newer release wrote cannot.
    pub fn holds(&self, key: &Key) -> Result<bool> {
        match self.read(key) {
            Err(Error::Damaged { .. }) => Ok(true),
            other => Ok(other?.is_some()),
        }
    }

    pub fn place_of_use(&self, key: &Key) -> Result<Option<String>> {
        if let Some(place) = self.pool.scope().use_elsewhere(key)? {
            return Ok(Some(place));
        }
        let folder = Location::of(files::open_folder(&self.join(key.path()))?.as_fd())?;
        match self
            .pool
            .namespace
            .mounts_covering(folder.may_contain())?
            .iter()
            .find(|mount| folder.contains(&mount.root))
        {
            Some(mount) => Ok(Some(format!("at {:?}", mount.point))),
            None => self.place_of_image_use(key),
        }
    }
}

/// An entry that a retry found. The process that made it may have died before its name was durable.
fn settled(existing: Entry) -> Result<Entry> {
    existing.check_content()?;
    files::sync_parent(&existing.folder)?;
    Ok(existing)
}

pub fn make_empty(draft: &Entry) -> Result<()> {
    let path = draft.content();
    match draft.record.kind {
        Kind::Image => draft.create_image().map(drop),
        Kind::Directory => {
            let make =
                || fs::create_dir(&path).and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o755)));
            Ok(make().doing(|| format!("create {path:?}"))?)
        }
    }
}

pub fn finish_volume(draft: &Entry, is_empty: bool, wish: &Wish) -> Result<()> {
    if draft.record.kind == Kind::Directory {
        return wish.owner.apply(&files::open_folder(&draft.content())?);
    }
    let image = draft.open_image()?;
    if wish.mounts() && !is_empty {
        filesystem::renew_identity(&image, &draft.content())?;
    }
    if is_empty || wish.owner.is_given() {
        draft.set_due(Chore::Owner, true)?;
    }
    draft.extend(&image)
}
