//! Putting a volume back to one of its snapshots, or to a backup.
//!
//! The copy is built in `tmp`, and gets a name that starts with `restore.` once it is whole. Moving the old data out of the
//! volume is the commit. After a kill, a volume that has its data is whole, old or new, and one that has none takes
//! the copy's. Two renames do this on any filesystem, while NFS cannot exchange two names.

use std::path::Path;
use std::sync::Arc;

use super::account::{Grant, Purpose};
use super::changes::check_wanted;
use super::open::{NAMESPACE_FOLDER, RECORD};
use super::store::Source;
use super::{Entry, Key, Lock, OpenPool, Record};
use crate::host::lock::Sharing;
use crate::host::{Progress, files};
use crate::volume::{ContentSource, Error, Phase, Result, SnapshotId, Tearing, VolumeId};

/// Releases that know no restore cannot read a key from such a name, and so do not take the folder for rubbish.
pub const WHOLE: &str = "restore.";
/// A folder within the copy's, where the old data is removed with the rest.
pub const REPLACED: &str = "replaced";

impl OpenPool<'_> {
    /// The volume's data may be damaged or missing.
    pub fn restore(&self, id: &VolumeId, snapshot_id: &SnapshotId, progress: &Arc<Progress>) -> Result<()> {
        let (volume, _lock) = self.lock_for_restore(id)?;
        let (snapshot, lock) = self.locked(&ContentSource::Snapshot(snapshot_id.clone()))?;
        let Record { kind, size, filesystem, sector_bytes, encrypted, .. } = snapshot.record;
        // A volume has the id of any earlier one of its name, whose snapshots are not its own unless it was made from one.
        let is_its_source =
            volume.record.origin.as_ref().and_then(|it| Key::in_id(it.id())).as_ref() == Some(&snapshot.key);
        let is_of_its_time = is_its_source || snapshot.record.created >= volume.record.created;
        if snapshot.record.origin != Some(ContentSource::Volume(id.clone()))
            || !is_of_its_time
            || kind != volume.record.kind
        {
            let reason = format!("snapshot {snapshot_id} was taken of another volume; make a new volume from it");
            return Err(Error::Unsuitable { id: id.clone(), reason });
        }
        let record = Record { size: size.max(volume.record.size), filesystem, sector_bytes, ..volume.record.clone() };
        if encrypted != record.encrypted {
            let reason = format!("snapshot {snapshot_id} is from before it was encrypted; make a new volume from it");
            return Err(Error::Unsuitable { id: id.clone(), reason });
        }
        let source = Source { entry: &snapshot, lock, tearing: Tearing::Refuse, progress };
        self.replace_data(&volume, record, progress, |draft, grant| volume.store.copy(self, source, draft, grant))
    }

    pub(super) fn lock_for_restore(&self, id: &VolumeId) -> Result<(Entry, Lock)> {
        let key = self.volume(id)?.key;
        let lock = self.lock(&key, Sharing::Exclusive)?;
        self.check_not_moving(&key, Phase::is_sealed)?;
        self.clear_scratch(&key)?;
        let volume = self.volume(id)?;
        self.place_of_use(&key)?.map_or(Ok((volume, lock)), |place| Err(Error::InUse { id: id.clone(), place }))
    }

    /// Gives the volume what `fill` puts in a draft, whole or not at all.
    pub(super) fn replace_data(
        &self,
        volume: &Entry,
        record: Record,
        progress: &Progress,
        fill: impl FnOnce(&Entry, Grant) -> Result<()>,
    ) -> Result<()> {
        let (key, store) = (&volume.key, volume.store);
        let grant = self.admit_bytes(store.space(self, &record, false)?, &record, Purpose::Restore)?;
        let fill = |draft: &Entry| fill(draft, grant);
        let finish = |draft: &Entry| store.grow(draft).and_then(|()| check_wanted(progress));
        let copy = self.build((key, self.new_scratch(key, WHOLE)?), (record, store), fill, finish)?;
        let commit = || {
            if files::exists(&volume.content())? {
                files::make_lasting_folder(&copy.folder.join(REPLACED))?;
                files::rename(&volume.content(), &copy.folder.join(REPLACED).join(store.properties().content_name))?;
            }
            files::sync(&volume.folder)
        };
        let committed = commit();
        self.clear_scratch(key)?;
        Ok(committed?)
    }

    /// Does nothing unless the restore that made `copy` was committed and not finished. Safe to repeat.
    pub(super) fn finish_restore(&self, key: &Key, copy: &Path) -> Result<()> {
        let folder = self.join(key.path());
        let (new, old) = (files::names_in(copy)?, files::names_if_any(&folder)?);
        let is_data = |name: &&String| self.pool.stores.all().any(|store| store.properties().content_name == *name);
        let (Some(data), None, false) = (new.iter().find(is_data), old.iter().find(is_data), old.is_empty()) else {
            return Ok(());
        };
        // Whatever else a store keeps beside the data describes the old data.
        let stays =
            |name: &str| [RECORD, super::superseded::MARK].contains(&name) || name.starts_with(NAMESPACE_FOLDER);
        for name in old.iter().filter(|name| !stays(name)) {
            files::remove(&folder.join(name))?;
        }
        for name in new.iter().filter(|name| *name != data && *name != REPLACED) {
            files::replace(&folder.join(name), &files::read(&copy.join(name))?.unwrap_or_default())?;
        }
        files::rename(&copy.join(data), &folder.join(data))?;
        files::sync(&folder)?;
        Ok(files::sync(copy)?)
    }
}
