//! What the default pool keeps in place of an entry that lies in an extra pool.
//!
//! So an id need not name its pool, a name has one volume on a node, and no volume seems deleted while its disk is missing.
//! A pointer is made before its entry and removed after it. One whose pool lacks the entry stands for nothing.

use serde::{Deserialize, Serialize};

use super::open::RECORD;
use super::{EntryKind, Key, OpenPool, Pool, Record, record, reserve};
use crate::host::files;
use crate::host::lock::Sharing;
use crate::volume::{Error, Name, PoolName, Result};

/// Releases that know only one pool refuse it, and so cannot delete it.
const FORMAT: u32 = 2;

/// The content of its `record.json`.
#[derive(Serialize, Deserialize)]
pub struct Pointer {
    format: u32,
    pub name: Name,
    pub in_pool: PoolName,
}

impl Pointer {
    pub fn decode(json: &[u8]) -> Option<Self> {
        record::decode(json, FORMAT).ok()
    }
}

impl OpenPool<'_> {
    pub(super) fn pointer(&self, key: &Key) -> Option<Pointer> {
        Pointer::decode(&files::read(&self.join(key.path()).join(RECORD)).ok()??)
    }

    /// For an entry that this pool is about to get. The default pool itself needs none.
    pub(super) fn add_pointer(&self, key: &Key, record: &Record) -> Result<()> {
        self.in_home(key, |home| match home.pointer(key) {
            Some(pointer) if pointer.in_pool == *self.pool.name() => Ok(()),
            None if !home.holds(key)? => home.point_to(self.pool, key, record),
            _ => Err(Error::NameTaken { name: record.name.clone(), difference: "pool" }),
        })
    }

    /// The pointer stays if this pool has the entry. The caller holds the key's lock.
    pub(super) fn remove_pointer(&self, key: &Key) -> Result<()> {
        self.in_home(key, |home| {
            let is_own = home.pointer(key).is_some_and(|pointer| pointer.in_pool == *self.pool.name());
            if is_own && !files::exists(&self.join(key.path()))? { home.discard(key) } else { Ok(()) }
        })
    }

    /// Does nothing if this is the default pool. A key is always locked in an extra pool first.
    pub(super) fn in_home(&self, key: &Key, work: impl FnOnce(&OpenPool) -> Result<()>) -> Result<()> {
        let Some(home) = self.pool.home() else { return Ok(()) };
        let home = home.root()?;
        let _lock = home.lock(key, Sharing::Exclusive)?;
        work(&home)
    }

    /// Whatever this pool has under the key is deleted. The caller holds the key's lock.
    pub(super) fn point_to(&self, extra: &Pool, key: &Key, record: &Record) -> Result<()> {
        let pointer = Pointer { format: FORMAT, name: record.name.clone(), in_pool: extra.name().clone() };
        let (json, place) = (record::encode(&pointer)?, self.join(key.path()));
        // Other pools take volumes while this one is full.
        let written = reserve::spend_if_full(&self.folder, || {
            self.note_id_of(extra)?;
            let draft = self.new_scratch(key, "")?;
            files::make_private_folder(&draft)?;
            files::write(&draft.join(RECORD), &json)?;
            files::sync(&draft)?;
            self.put_in_place(key, &draft)
        });
        written.and_then(|()| Ok(files::sync_parent(&place)?)).and(self.clear_scratch(key))
    }

    /// Moves what is in the way to `tmp`.
    pub(super) fn put_in_place(&self, key: &Key, draft: &std::path::Path) -> Result<()> {
        let place = self.join(key.path());
        if files::exists(&place)? {
            files::rename(&place, &self.new_scratch(key, "")?)?;
        }
        Ok(files::rename(draft, &place)?)
    }

    /// Removes the pointers that a kill left, and makes those that are missing, as when the default pool is new or this
    /// one has been renamed. `is_served` tells the names of the node's pools.
    pub(super) fn mend_pointers(&self, is_served: impl Fn(&PoolName) -> bool) -> Result<()> {
        let Some(home) = self.pool.home().map(Pool::root).transpose()? else { return Ok(()) };
        for kind in [EntryKind::Volumes, EntryKind::Snapshots] {
            let own = self.keys(kind)?;
            for key in home.keys(kind)?.iter().filter(|key| own.binary_search(key).is_err()) {
                if home.pointer(key).is_some_and(|pointer| pointer.in_pool == *self.pool.name()) {
                    let _lock = self.lock(key, Sharing::Exclusive)?;
                    self.clear_scratch(key).and_then(|()| self.remove_pointer(key))?;
                }
            }
            let is_missing = |key: &Key| match home.pointer(key) {
                Some(pointer) => Result::Ok(!is_served(&pointer.in_pool)),
                None => Ok(!files::exists(&home.join(key.path()))?),
            };
            for key in &own {
                if is_missing(key)? {
                    let _lock = self.lock(key, Sharing::Exclusive)?;
                    let Ok(Some(entry)) = self.read(key) else { continue };
                    self.in_home(key, |home| {
                        if is_missing(key)? { home.point_to(self.pool, key, &entry.record) } else { Ok(()) }
                    })?;
                }
            }
        }
        Ok(())
    }
}
