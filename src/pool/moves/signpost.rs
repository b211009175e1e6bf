//! What is left of an entry that has moved away: a file `moved/<key>` that names its new node.
//!
//! Its old id must not delete as OK while the data lives, whichever controller is asked. The catalogs say how long that is.

use super::{MoveError, read_note, remove_if_any};
use crate::host::files;
use crate::pool::{Key, OpenPool};
use crate::volume::{NodeLabel, Result};

const MOVED: &str = "moved";

impl OpenPool<'_> {
    pub(super) fn put_signpost(&self, key: &Key, to: &NodeLabel) -> Result<()> {
        self.write_note(&self.join(MOVED).join(key.to_string()), to)
    }

    pub(super) fn remove_signpost(&self, key: &Key) -> Result<()> {
        remove_if_any(&self.join(MOVED).join(key.to_string()))
    }

    /// For an entry that is not here.
    pub fn check_not_moved(&self, key: &Key) -> Result<()> {
        if self.pool.owner().is_none() {
            return Ok(());
        }
        let Some(first) = read_note::<NodeLabel>(&self.join(MOVED).join(key.to_string()))? else { return Ok(()) };
        let Some(to) = self.other_holders(key)?.into_iter().min_by_key(|node| *node != first) else { return Ok(()) };
        Err(MoveError::Moved { id: self.pool.id(key), new_id: key.id(Some(&to)), to }.into())
    }

    pub fn remove_dead_signposts(&self) -> Result<()> {
        let names = files::names_if_any(&self.join(MOVED))?;
        names.iter().filter_map(|name| Key::parse_any(name)).try_for_each(|key| self.remove_signpost_if_dead(&key))
    }

    pub fn remove_signpost_if_dead(&self, key: &Key) -> Result<()> {
        let is_there = files::exists(&self.join(MOVED).join(key.to_string()))?;
        if is_there && self.other_holders(key)?.is_empty() { self.remove_signpost(key) } else { Ok(()) }
    }
}
