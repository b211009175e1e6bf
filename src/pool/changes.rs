//! Creating, expanding and deleting. Each of these takes the locks it needs and is safe to repeat.

use std::time::SystemTime;

use super::open::RECORD;
use super::{Entry, EntryKind, Key, Lock, OpenPool, Record, VolumeOptions, mount_inside, record, store};
use crate::host::files;
use crate::host::lock::Sharing;
use crate::volume::{ContentSource, Error, Result, Size, SizeRange, SnapshotSpec, Tearing, VolumeId, VolumeSpec};

impl OpenPool<'_> {
    pub fn volume(&self, id: &VolumeId) -> Result<Entry> {
        self.read(&self.pool.volume_key(id)?)?.ok_or_else(|| Error::NoVolume(id.clone()))
    }

    pub fn find(&self, kind: EntryKind, id: &str) -> Result<Option<Entry>> {
        Ok(self.pool.key(kind, id)?.map(|key| self.read(&key)).transpose()?.flatten())
    }

    /// Reads an entry that cannot then change until the guard is dropped.
    pub fn locked(&self, origin: &ContentSource) -> Result<(Entry, Lock)> {
        let kind = EntryKind::of(origin);
        let sharing = if kind == EntryKind::Volumes { Sharing::Exclusive } else { Sharing::Shared };
        let missing = origin.clone().missing();
        let Some(Entry { key, .. }) = self.find(kind, origin.id())? else { return Err(missing) };
        let lock = self.lock(&key, sharing)?;
        let entry = self.read(&key)?.ok_or(missing)?;
        entry.check_content()?;
        Ok((entry, lock))
    }

    pub fn create_volume(&self, key: &Key, spec: &VolumeSpec, options: &VolumeOptions) -> Result<Entry> {
        let _lock = self.lock(key, Sharing::Exclusive)?;
        let excluded = self.pool.owner().filter(|owner| !spec.placement.allows(owner));
        if let Some(existing) = self.read(key)? {
            let elsewhere = excluded.map(|_| "topology");
            return match options.difference(spec, &existing.record)?.or(elsewhere) {
                Some(difference) => Err(Error::NameTaken { name: spec.name.clone(), difference }),
                None => settled(existing),
            };
        }
        let source = spec.origin.as_ref().map(|origin| self.locked(origin)).transpose()?;
        let source = source.as_ref().map(|(entry, _lock)| entry);
        let (record, store) = options.record(spec, source.map(Entry::record_as_found).transpose()?.as_ref())?;
        if let Some(owner) = excluded {
            return Err(Error::NoSuchPlace(owner.to_string()));
        }
        self.ensure_room(store.space(self, &record, spec.size.required().is_some())?)?;
        let fill = |draft: &Entry| match source {
            Some(source) => store.copy(self, source, draft, Tearing::Refuse),
            None => store.create(draft),
        };
        self.add(key, (record, store), fill, |draft| store.finish(draft, options, source.is_none()))
    }

    pub fn create_snapshot(&self, key: &Key, spec: &SnapshotSpec, tearing: Tearing) -> Result<Entry> {
        let origin = ContentSource::Volume(spec.source.clone());
        let _lock = self.lock(key, Sharing::Exclusive)?;
        match self.read(key)? {
            Some(existing) if existing.record.origin.as_ref() == Some(&origin) => return settled(existing),
            Some(_) => return Err(Error::NameTaken { name: spec.name.clone(), difference: "source" }),
            None => {}
        }
        let (source, _source_lock) = self.locked(&origin)?;
        let (name, origin, created) = (spec.name.clone(), Some(origin), SystemTime::now());
        let record = Record { name, origin, created, preallocate: false, ..source.record.clone() };
        self.add(key, (record, source.store), |draft| source.store.copy(self, &source, draft, tearing), |_| Ok(()))
    }

    pub fn expand(&self, id: &VolumeId, range: SizeRange) -> Result<Entry> {
        let (mut volume, _lock) = self.locked(&ContentSource::Volume(id.clone()))?;
        let size = range.grow(volume.record.size, volume.store.properties().size_step)?;
        if size == volume.record.size {
            files::sync(&volume.folder)?;
            return Ok(volume);
        }
        self.ensure_room(Size(size.0 - volume.record.size.0))?;
        volume.record.size = size;
        // The data grows first. Data that is larger than its record says is sound, and data that is smaller is not.
        volume.store.grow(&volume)?;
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
        match mount_inside(&self.join(key.path()), &self.pool.namespace)? {
            Some(point) => Ok(Some(format!("at {point:?}"))),
            None => store::all().find_map(|store| store.place_of_use(self, key).transpose()).transpose(),
        }
    }
}

/// Checks and syncs an entry that a retry found, since the process that made it may have died before syncing.
fn settled(existing: Entry) -> Result<Entry> {
    existing.check_content()?;
    files::sync_parent(&existing.folder)?;
    Ok(existing)
}
