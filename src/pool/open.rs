//! The folders of an open pool, its locks, and reading its entries.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::io::Errno;

use super::record::{self, Unreadable};

use super::{Entry, EntryKind, Key, Lock, Pool, Record, store};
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

    /// Listing the folder also renews what this node has cached of it.
    pub(super) fn was_removed_elsewhere(&self, folder: &Path) -> bool {
        self.pool.owner().is_none() && files::names_in(folder).is_err_and(|error| error.errno() == Some(Errno::NOENT))
    }
}

pub fn wait_for_lock(timeout: Duration, mut attempt: impl FnMut() -> Result<Option<Lock>>) -> Result<Option<Lock>> {
    let mut outcome = Ok(None);
    host::wait_until(timeout, || {
        outcome = attempt();
        Ok(!matches!(outcome, Ok(None)))
    })?;
    outcome
}
