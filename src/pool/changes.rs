//! Creating, expanding and deleting. Each of these takes the locks it needs and is safe to repeat.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use super::account::{Grant, Purpose};
use super::open::RECORD;
use super::store::{Source, Store};
use super::{Entry, EntryKind, Key, Lock, OpenPool, Pool, Record, VolumeOptions, mount_inside, record};
use crate::host::lock::Sharing;
use crate::host::{Context, Progress, files};
use crate::volume::{
    ContentSource, Error, Format, Name, NodeLabel, Phase, Result, Size, SizeRange, SnapshotSpec, Tearing, VolumeId,
    VolumeSpec,
};

impl<'pool> OpenPool<'pool> {
    pub fn volume(&self, id: &VolumeId) -> Result<Entry> {
        self.read(&self.pool.volume_key(id)?)?.ok_or_else(|| Error::NoVolume(id.clone()))
    }

    pub fn find(&self, kind: EntryKind, id: &str) -> Result<Option<Entry>> {
        Ok(self.key(kind, id)?.map(|key| self.read(&key)).transpose()?.flatten())
    }

    /// A snapshot also goes by the ids that it had before it was moved here, since nothing that holds one is rebound.
    pub(super) fn key(&self, kind: EntryKind, id: &str) -> Result<Option<Key>> {
        self.pool.key(kind, id).or_else(|error| match Key::from_id(kind, id) {
            Some((key, Some(node))) if kind == EntryKind::Snapshots => {
                let moved = self.read(&key)?.filter(|entry| entry.record.former_nodes.contains(&node));
                moved.map(|_| Some(key)).ok_or(error)
            }
            _ => Err(error),
        })
    }

    /// Reads an entry that cannot then change until the guard is dropped.
    pub fn locked(&self, origin: &ContentSource) -> Result<(Entry, Lock)> {
        let missing = origin.clone().missing();
        let Some(Entry { key, .. }) = self.find(EntryKind::of(origin), origin.id())? else { return Err(missing) };
        let locked = self.lock_entry(&key)?.ok_or(missing)?;
        self.check_not_moving(&key, Phase::is_sealed)?;
        Ok(locked)
    }

    /// Like [`Self::locked`], also for one that a move has sealed.
    pub(super) fn lock_entry(&self, key: &Key) -> Result<Option<(Entry, Lock)>> {
        let sharing = if key.kind == EntryKind::Volumes { Sharing::Exclusive } else { Sharing::Shared };
        let lock = self.lock(key, sharing)?;
        let Some(mut entry) = self.read(key)? else { return Ok(None) };
        if let Err(error) = entry.check_content() {
            // A kill may have interrupted a restore.
            if key.kind == EntryKind::Snapshots {
                return Err(error);
            }
            self.clear_scratch(key)?;
            entry = self.read(key)?.ok_or(error)?;
            entry.check_content()?;
        }
        Ok(Some((entry, lock)))
    }

    pub fn create_volume(
        &self,
        key: &Key,
        spec: &VolumeSpec,
        options: &VolumeOptions,
        progress: &Arc<Progress>,
    ) -> Result<Entry> {
        let source = || spec.origin.as_ref().map(|origin| self.locked(origin)).transpose();
        self.create_volume_from(key, spec, options, progress, source)
    }

    /// `source` is called only if the volume does not exist yet.
    pub(super) fn create_volume_from(
        &self,
        key: &Key,
        spec: &VolumeSpec,
        options: &VolumeOptions,
        progress: &Arc<Progress>,
        source: impl FnOnce() -> Result<Option<(Entry, Lock)>>,
    ) -> Result<Entry> {
        let _lock = self.lock(key, Sharing::Exclusive)?;
        if let Some(existing) = self.made_earlier(key, spec, options)? {
            return Ok(existing);
        }
        let source = source()?;
        let original = source.as_ref().map(|(entry, _)| entry.record_as_found()).transpose()?;
        let (record, store) = options.record(self, spec, original.as_ref())?;
        if let Some(owner) = self.excluded_by(spec) {
            return Err(Error::NoSuchPlace(owner.to_string()));
        }
        let grant = self.admit_from(original.as_ref(), (&record, store), spec, options)?;
        let is_crossing = original.as_ref().is_some_and(|original| original.kind != record.kind);
        let fill = |draft: &Entry| {
            let Some((entry, lock)) = source else { return grant.spend(|| store.create(self, draft)) };
            let source = Source { entry: &entry, lock, tearing: Tearing::Refuse, progress };
            if is_crossing {
                grant.spend(|| store.create(self, draft))?;
                store.write(self, draft, options, Format::Files, source.into_files(self)?)
            } else {
                store.copy(self, source, draft, grant)
            }
        };
        let finish = |draft: &Entry| {
            if !is_crossing {
                store.finish(draft, options, original.is_none())?;
            }
            self.check_takes_volumes()?;
            check_wanted(progress)
        };
        self.build(self.place(key), (record, store), fill, finish)
    }

    /// The volume that an earlier call made for this spec. Fails if another has its name.
    pub(super) fn made_earlier(&self, key: &Key, spec: &VolumeSpec, options: &VolumeOptions) -> Result<Option<Entry>> {
        let Some(existing) = self.read(key)? else { return Ok(None) };
        if let Some(reason) = self.why_superseded(&existing)? {
            return Err(Error::Unsuitable { id: existing.volume_id()?, reason });
        }
        let elsewhere = self.excluded_by(spec).map(|_| "topology");
        match options.difference(spec, &existing.record)?.or(elsewhere) {
            Some(difference) => Err(Error::NameTaken { name: spec.name.clone(), difference }),
            None => settled(existing).map(Some),
        }
    }

    fn excluded_by(&self, spec: &VolumeSpec) -> Option<&NodeLabel> {
        self.pool.owner().filter(|owner| !spec.placement.allows(owner))
    }

    /// Fails unless the pool has room for a new volume, and holds that room for one that reserves it.
    pub fn admit(&self, record: &Record, store: &dyn Store, has_size: bool) -> Result<Grant<'pool>> {
        self.admit_bytes(store.space(self, record, has_size)?, record, Purpose::Reservation)
    }

    /// As [`Self::admit`]. A read-only copy needs only the room of its data, which the store asks for as it copies.
    pub(super) fn admit_from(
        &self,
        original: Option<&Record>,
        (record, store): (&Record, &dyn Store),
        spec: &VolumeSpec,
        options: &VolumeOptions,
    ) -> Result<Grant<'pool>> {
        let whole = store.space(self, record, spec.size.required().is_some())?;
        let is_plain_copy = original.is_some_and(|original| original.kind == record.kind);
        let never_grows = is_plain_copy && options.only_reads() && !record.preallocate;
        self.admit_bytes(if never_grows { Size(0) } else { whole }, record, Purpose::Reservation)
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
        self.snapshot_into(self.place(key), Some(&spec.name), &origin, tearing, progress)
    }

    /// With no name, the snapshot takes that of its volume.
    pub(super) fn snapshot_into(
        &self,
        place: (&Key, PathBuf),
        name: Option<&Name>,
        origin: &ContentSource,
        tearing: Tearing,
        progress: &Arc<Progress>,
    ) -> Result<Entry> {
        let (source, lock) = self.locked(origin)?;
        let (name, origin, created) =
            (name.unwrap_or(&source.record.name).clone(), Some(origin.clone()), SystemTime::now());
        let record =
            Record { name, origin, created, preallocate: false, former_nodes: Vec::new(), ..source.record.clone() };
        let fill = |draft: &Entry| {
            let nothing = self.grant(Size(0), Purpose::Copy)?;
            source.store.copy(self, Source { entry: &source, lock, tearing, progress }, draft, nothing)
        };
        self.build(place, (record, source.store), fill, |_| check_wanted(progress))
    }

    pub fn expand(&self, id: &VolumeId, range: SizeRange) -> Result<Entry> {
        let (mut volume, _lock) = self.locked(&ContentSource::Volume(id.clone()))?;
        let step = volume.store.size_step()?;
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
        if self.may_delete(key, |phase| phase == Phase::Stopping || phase.is_sealed())?
            && let Some(place) = self.place_of_use(key)?
        {
            return Err(Error::InUse { id: id.clone(), place });
        }
        let discarded = self.discard(key);
        self.interrupt_move_of(key).and(discarded)
    }

    pub fn delete_snapshot(&self, key: &Key) -> Result<()> {
        let _lock = self.lock(key, Sharing::Exclusive)?;
        self.may_delete(key, Phase::is_sealed)?;
        self.discard(key)
    }

    /// Says whether the entry is here. It fails if the data would live on in another pool.
    fn may_delete(&self, key: &Key, is_too_far: fn(Phase) -> bool) -> Result<bool> {
        let is_here = self.holds(key)?;
        let other = self.pool.home().map(Pool::root).transpose()?;
        let home = other.as_ref().unwrap_or(self);
        let has_changed_pools = other.is_some()
            && !is_here
            && home.join(key.path()).exists()
            && home.pointer(key).is_none_or(|pointer| pointer.in_pool != *self.pool.name());
        if has_changed_pools || self.pool.owner().is_some() && home.is_changing_pools(key)? {
            return Err(Error::Busy(self.pool.id(key)));
        }
        if is_here { self.check_not_moving(key, is_too_far) } else { home.check_not_moved(key) }.map(|()| is_here)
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
            None => self.pool.stores.all().find_map(|store| store.place_of_use(self, key).transpose()).transpose(),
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
