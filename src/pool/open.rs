//! The folders of an open pool, and how an entry enters and leaves them whole.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::io::Errno;

use super::record::{self, Unreadable};
use super::store::{self, Store};
use super::{Entry, EntryKind, Key, Lock, Pool, Record, reserve};
use crate::host::lock::Sharing;
use crate::host::space::Space;
use crate::host::{self, files};
use crate::volume::{Error, LOCK_TIMEOUT, Result, Size};

/// Entries that are being built or deleted. Whatever is here while its lock is free is rubbish.
pub const SCRATCH: &str = "tmp";
pub const FROZEN: &str = "frozen";
pub const RESCUED: &str = "rescued";
pub const LOCKS: &str = "locks";
pub const FOLDERS: [&str; 5] = ["volumes", "snapshots", SCRATCH, FROZEN, RESCUED];
pub const RECORD: &str = "record.json";
/// Beside a volume's record. It notes the Nomad namespace that the volume belongs to.
pub const NAMESPACE_FOLDER: &str = "nomad-namespace";

/// With less than this free, a pool counts as full.
pub const NEARLY_FULL: Size = Size(1 << 20);

/// The pool, checked and held open for one operation.
pub struct OpenPool<'a> {
    pub pool: &'a Pool,
    pub folder: File,
}

impl OpenPool<'_> {
    pub fn join(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.pool.path().join(relative)
    }

    /// Excludes other processes as well as other threads.
    pub fn lock(&self, key: &Key, sharing: Sharing) -> Result<Lock> {
        self.lock_within(LOCK_TIMEOUT, key, sharing)?.ok_or_else(|| Error::Busy(self.pool.id(key)))
    }

    pub fn lock_within(&self, timeout: Duration, key: &Key, sharing: Sharing) -> Result<Option<Lock>> {
        let try_lock = || self.pool.scope().try_lock(&self.folder, key, sharing);
        if let Some(lock) = try_lock()? {
            return Ok(Some(lock));
        }
        // The filesystem may hang or be unmounted during the wait.
        let lock = wait_for_lock(timeout, || self.pool.open_folder().and_then(|_| try_lock()))?;
        self.pool.open_folder().map(|_| lock)
    }

    pub fn free(&self) -> Result<Size> {
        Ok(Size(Space::at(self.pool.path())?.bytes.available))
    }

    pub fn ensure_room(&self, wanted: Size) -> Result<()> {
        let free = self.free()?;
        if wanted > free { Err(Error::PoolFull { pool: self.pool.path().into(), free, wanted }) } else { Ok(()) }
    }

    /// `None` only when the entry's folder does not exist.
    pub fn read(&self, key: &Key) -> Result<Option<Entry>> {
        let folder = self.join(key.path());
        let id = self.pool.id(key);
        files::revalidate(&self.join(key.kind.folder()));
        if self.was_removed_elsewhere(&folder) {
            return Ok(None);
        }
        let newest = store::all().fold(0, |newest, store| store.properties().record_format.max(newest));
        let problem = match files::read(&folder.join(RECORD)) {
            Ok(None) if !files::exists(&folder)? => return Ok(None),
            // A reader that holds no lock can look just before the folder is moved into place.
            Ok(None) if files::exists(&folder.join(RECORD))? => return self.read(key),
            Ok(None) => format!("its {RECORD} is missing"),
            Err(cause) if cause.is_lost_server() => return Err(self.pool.marker_check.unusable(cause.to_string())),
            Err(cause) => cause.to_string(),
            Ok(Some(json)) => match record::decode::<Record>(&json, newest) {
                Ok(record) => match store::of(record.kind) {
                    Some(store) => return Ok(Some(Entry { key: key.clone(), id, folder, record, store })),
                    None => format!("its {RECORD} cannot be read (it has an unknown type)"),
                },
                Err(Unreadable::Malformed(cause)) => format!("its {RECORD} cannot be read ({cause})"),
                Err(Unreadable::Newer(format)) => {
                    let problem = format!("{id} has the format {format}, newer than {newest}; upgrade stowage");
                    return Err(self.pool.marker_check.unusable(problem));
                }
            },
        };
        Err(Error::Damaged { id, problem, folder })
    }

    /// The keys of all volumes or of all snapshots, in order.
    pub fn keys(&self, kind: EntryKind) -> Result<Vec<Key>> {
        let names = files::names_in(&self.join(kind.folder()))?;
        let mut keys: Vec<_> = names.iter().filter_map(|name| Key::parse(kind, name)).collect();
        keys.sort_unstable();
        Ok(keys)
    }

    /// Builds an entry out of sight and moves it into place. The caller holds the key's lock.
    ///
    /// `fill` and `finish` together must make the content durable. What `fill` leaves unsynced shares a journal commit
    /// with the record, which makes the later syncs cheap.
    pub fn add(
        &self,
        key: &Key,
        (record, store): (Record, &'static dyn Store),
        fill: impl FnOnce(&Entry) -> Result<()>,
        finish: impl FnOnce(&Entry) -> Result<()>,
    ) -> Result<Entry> {
        reserve::refill(&self.folder);
        let draft = Entry { key: key.clone(), id: self.pool.id(key), folder: self.new_scratch(key)?, record, store };
        let folder = self.join(key.path());
        let build = || -> Result<()> {
            self.clear_scratch(key)?;
            files::make_private_folder(&draft.folder)?;
            fill(&draft)?;
            files::write(&draft.folder.join(RECORD), &record::encode(&draft.record)?)?;
            finish(&draft)?;
            files::sync(&draft.folder)?;
            files::rename(&draft.folder, &folder)?;
            Ok(files::sync_parent(&folder)?)
        };
        build().inspect_err(|_| warn_if_left(self.clear_scratch(key)))?;
        Ok(Entry { folder, ..draft })
    }

    /// Removes the entry durably before it deletes any data. The caller holds the key's lock.
    pub fn discard(&self, key: &Key) -> Result<()> {
        let (folder, scratch) = (self.join(key.path()), self.new_scratch(key)?);
        self.clear_scratch(key)?;
        if !self.was_removed_elsewhere(&folder) && files::exists(&folder)? {
            match files::rename(&folder, &scratch).map_err(Error::from) {
                Err(error) if reserve::is_lack_of_space(&error) => remove_in_place(&folder)?,
                other => other?,
            }
        }
        // A retry syncs too, since the process that renamed may have died before it synced.
        files::sync_parent(&folder)?;
        destroy(&scratch)?;
        reserve::refill(&self.folder);
        Ok(())
    }

    /// Removes what killed processes left half built or half deleted.
    pub fn sweep(&self) -> Result<()> {
        for key in self.unfinished()? {
            if let Some(_lock) = self.lock_within(Duration::from_secs(1), &key, Sharing::Exclusive)? {
                files::sync_parent(&self.join(key.path()))?;
                warn_if_left(self.clear_scratch(&key));
            }
        }
        if self.pool.marker_check.has_content()? {
            reserve::refill(&self.folder);
        }
        Ok(())
    }

    fn clear_scratch(&self, key: &Key) -> host::Result<()> {
        let names = files::names_in(&self.join(SCRATCH))?;
        let mut own = names.iter().filter(|name| key_of_scratch(name).as_ref() == Some(key));
        own.try_for_each(|name| destroy(&self.join(SCRATCH).join(name)))
    }

    /// Listing the folder also renews what this node has cached of it.
    fn was_removed_elsewhere(&self, folder: &Path) -> bool {
        self.pool.owner().is_none() && files::names_in(folder).is_err_and(|error| error.errno() == Some(Errno::NOENT))
    }

    /// No name is used twice. After another node has moved a draft into place, this node's cache may still lead from
    /// the draft's name to the same folder, now a live volume.
    fn new_scratch(&self, key: &Key) -> Result<PathBuf> {
        Ok(self.join(SCRATCH).join(format!("{key}.{}", host::random_name()?)))
    }
}

/// A rename can need space where a removal does not. Without its record the entry is damaged, so after a kill it can be
/// deleted but not mounted.
fn remove_in_place(folder: &Path) -> host::Result<()> {
    files::remove(&folder.join(RECORD))?;
    files::sync(folder)?;
    destroy(folder)
}

/// Every store is asked, since the folder may have no record.
fn destroy(folder: &Path) -> host::Result<()> {
    if folder.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        store::all().try_for_each(|store| store.destroy(folder))?;
    }
    files::remove(folder)
}

pub fn key_of_scratch(name: &str) -> Option<Key> {
    Key::parse_any(name.split('.').next()?)
}

pub fn wait_for_lock(timeout: Duration, mut attempt: impl FnMut() -> Result<Option<Lock>>) -> Result<Option<Lock>> {
    let mut outcome = Ok(None);
    host::wait_until(timeout, || {
        outcome = attempt();
        Ok(!matches!(outcome, Ok(None)))
    })?;
    outcome
}

fn warn_if_left(removal: host::Result<()>) {
    if let Err(error) = removal {
        tracing::warn!(%error, "left a temporary folder for the next start to remove");
    }
}
