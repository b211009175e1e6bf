//! Creating, expanding and deleting. Each of these takes the locks it needs and is safe to repeat.

use std::sync::Arc;
use std::time::SystemTime;

use super::account::{Grant, Purpose};
use super::open::RECORD;
use super::store::{Source, Store};
use super::{Entry, EntryKind, Key, Lock, OpenPool, Record, VolumeOptions, mount_inside, record, store};
use crate::host::lock::Sharing;
use crate::host::{Context, Progress, files};
use crate::volume::{
    ContentSource, Error, Format, Result, Size, SizeRange, SnapshotSpec, Tearing, VolumeId, VolumeSpec,
};

impl<'pool> OpenPool<'pool> {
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
        let mut entry = self.read(&key)?.ok_or(missing)?;
        if let Err(error) = entry.check_content() {
            // A kill may have interrupted a restore.
            if kind == EntryKind::Snapshots {
                return Err(error);
            }
            self.clear_scratch(&key)?;
            entry = self.read(&key)?.ok_or(error)?;
            entry.check_content()?;
        }
        Ok((entry, lock))
    }

    pub fn create_volume(
        &self,
        key: &Key,
        spec: &VolumeSpec,
        options: &VolumeOptions,
        progress: &Arc<Progress>,
    ) -> Result<Entry> {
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
        let original = source.as_ref().map(|(entry, _)| entry.record_as_found()).transpose()?;
        let (record, store) = options.record(self, spec, original.as_ref())?;
        if let Some(owner) = excluded {
            return Err(Error::NoSuchPlace(owner.to_string()));
        }
        let grant = self.admit(&record, store, spec.size.required().is_some())?;
        let is_crossing = original.as_ref().is_some_and(|original| original.kind != record.kind);
        let fill = |draft: &Entry| {
            grant.spend(|| store.create(draft))?;
            let Some((entry, lock)) = source else { return Ok(()) };
            let source = Source { entry: &entry, lock, tearing: Tearing::Refuse, progress };
            if is_crossing {
                store.write(self, draft, options, Format::Files, source.into_files(self)?)
            } else {
                store.copy(self, source, draft)
            }
        };
        let finish = |draft: &Entry| {
            if !is_crossing {
                store.finish(draft, options, original.is_none())?;
            }
            check_wanted(progress)
        };
        self.build(self.place(key), (record, store), fill, finish)
    }

    /// Fails unless the pool has room for a new volume, and holds that room for one that reserves it.
    pub fn admit(&self, record: &Record, store: &dyn Store, has_size: bool) -> Result<Grant<'pool>> {
        self.admit_bytes(store.space(self, record, has_size)?, record, Purpose::Reservation)
    }

    pub(super) fn admit_bytes(&self, wanted: Size, record: &Record, purpose: Purpose) -> Result<Grant<'pool>> {
        if !record.preallocate {
            self.ensure_room(wanted)?;
        }
        self.grant(if record.preallocate { wanted } else { Size(0) }, purpose)
    }

    pub fn create_snapshot(
        &self,
        key: &Key,
        spec: &SnapshotSpec,
        tearing: Tearing,
        progress: &Arc<Progress>,
    ) -> Result<Entry> {
        let origin = ContentSource::Volume(spec.source.clone());
        let _lock = self.lock(key, Sharing::Exclusive)?;
        match self.read(key)? {
            Some(existing) if existing.record.origin.as_ref() == Some(&origin) => return settled(existing),
            Some(_) => return Err(Error::NameTaken { name: spec.name.clone(), difference: "source" }),
            None => {}
        }
        let (source, lock) = self.locked(&origin)?;
        let (name, origin, created) = (spec.name.clone(), Some(origin), SystemTime::now());
        let record = Record { name, origin, created, preallocate: false, ..source.record.clone() };
        let fill = |draft: &Entry| {
            source.store.create(draft)?;
            source.store.copy(self, Source { entry: &source, lock, tearing, progress }, draft)
        };
        self.build(self.place(key), (record, source.store), fill, |_| check_wanted(progress))
    }

    pub fn expand(&self, id: &VolumeId, range: SizeRange) -> Result<Entry> {
        let (mut volume, _lock) = self.locked(&ContentSource::Volume(id.clone()))?;
        let step = volume.store.properties().size_step;
        let size = range.grow(volume.record.size, step)?;
        if size == volume.record.size {
            files::sync(&volume.folder)?;
            return Ok(volume);
        }
        let size = volume.record_as_found()?.size_to_grow_to(range, size, step)?;
        let grant = self.admit_bytes(Size(size.0 - volume.record.size.0), &volume.record, Purpose::Growth)?;
        volume.record.size = size;
        // The data grows first. Data that is larger than its record says is sound, and data that is smaller is not.
        grant.spend(|| volume.store.grow(&volume))?;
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

pub(super) fn check_wanted(progress: &Progress) -> Result<()> {
    Ok(progress.advance(0).doing(|| "finish the copy".into())?)
}

/// Checks and syncs an entry that a retry found, since the process that made it may have died before syncing.
fn settled(existing: Entry) -> Result<Entry> {
    existing.check_content()?;
    files::sync_parent(&existing.folder)?;
    Ok(existing)
}
