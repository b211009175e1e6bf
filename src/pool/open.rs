//! The folders of an open pool, its locks, and reading its entries.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::ValueEnum;
use rustix::io::Errno;

use super::pointer::Pointer;
use super::record::{self, NEWEST_FORMAT, Unreadable};

use super::{Entry, EntryKind, Key, Lock, Pool, Record};
use crate::host::lock::Sharing;
use crate::host::space::{Space, Usage};
use crate::host::{self, files};
use crate::volume::{Error, LOCK_TIMEOUT, Result, Size, VolumeType};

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
        Ok(Size(self.space()?.bytes.available))
    }

    /// That which the data lies in.
    pub fn space(&self) -> Result<Space> {
        Ok(match self.pool.stores.supply()? {
            Some(supply) => Space { bytes: supply.bytes, inodes: Usage { total: 0, used: 0, available: 0 } },
            None => Space::at(self.pool.path())?,
        })
    }

    pub fn recover_stores(&self) -> Result<()> {
        self.pool.stores.all().try_for_each(|store| store.recover(self))
    }

    /// Like [`Self::read`], but a pointer counts as nothing.
    pub fn read_own(&self, key: &Key) -> Result<Option<Entry>> {
        match self.read(key) {
            Err(Error::InOtherPool { .. }) => Ok(None),
            other => other,
        }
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
        let problem = match files::read(&folder.join(RECORD)) {
            Ok(None) if !files::exists(&folder)? => return Ok(None),
            // A reader that holds no lock can look just before the folder is moved into place.
            Ok(None) if files::exists(&folder.join(RECORD))? => return self.read(key),
            Ok(None) => format!("its {RECORD} is missing"),
            Err(cause) if cause.is_lost_server() => return Err(self.pool.marker_check.unusable(cause.to_string())),
            Err(cause) => cause.to_string(),
            Ok(Some(json)) => match record::decode::<Record>(&json, NEWEST_FORMAT) {
                Ok(record) => match self.pool.stores.of(record.kind) {
                    Some(store) => return Ok(Some(Entry { key: key.clone(), id, folder, record, store })),
                    None if VolumeType::value_variants().contains(&record.kind) => {
                        let problem =
                            format!("{id} is of the type {}; give the pool as it was given before", record.kind);
                        return Err(self.pool.marker_check.unusable(problem));
                    }
                    None => format!("its {RECORD} cannot be read (it has an unknown type)"),
                },
                Err(Unreadable::Malformed(cause)) => match Pointer::decode(&json) {
                    Some(pointer) => return Err(Error::InOtherPool { id, pool: pointer.in_pool }),
                    None => format!("its {RECORD} cannot be read ({cause})"),
                },
                Err(Unreadable::Newer(format)) => {
                    let problem = format!("{id} has the format {format}, newer than {NEWEST_FORMAT}; upgrade stowage");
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
