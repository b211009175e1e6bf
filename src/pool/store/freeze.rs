//! Freezing a volume's filesystem for a copy, and thawing one that a kill left frozen.

use std::path::PathBuf;

use crate::host::lock::Sharing;
use crate::host::{BlockDevice, files, filesystem};
use crate::node::{Freeze, Freezer, writable_root};
use crate::pool::open::FROZEN;
use crate::pool::{Key, OpenPool};
use crate::volume::Result;

impl OpenPool<'_> {
    pub(super) fn while_frozen(
        &self,
        key: &Key,
        device: &BlockDevice,
        prepare: impl Fn() -> Result<()>,
        copy: impl FnOnce(Freeze) -> Result<()>,
    ) -> Result<()> {
        self.thaw_if_left_frozen(key)?;
        let (namespace, mark, node) = (&self.pool.namespace, &self.freeze_mark(key), self.pool.node().as_str());
        Freezer { device, namespace, mark, node }.while_frozen(prepare, copy)
    }

    pub(super) fn thaw_all(&self) -> Result<()> {
        let keys = files::names_in(&self.join(FROZEN))?.into_iter().filter_map(|name| Key::of_volume(&name));
        let thaw = |key: Key| {
            if !self.was_frozen_here(&key)? {
                return Ok(());
            }
            let thawed = self.lock(&key, Sharing::Exclusive).and_then(|_lock| self.thaw_if_left_frozen(&key));
            thawed.inspect_err(|error| tracing::error!(volume = self.pool.id(&key), %error, "cannot thaw a volume; run fsfreeze -u on it"))
        };
        // One volume's failure does not keep the others frozen, and has the recovery tried again.
        keys.map(thaw).fold(Ok(()), Result::and)
    }

    /// The caller holds the key's lock, so no copy is running.
    pub(super) fn thaw_if_left_frozen(&self, key: &Key) -> Result<()> {
        let mark = self.freeze_mark(key);
        if !self.was_frozen_here(key)? {
            return Ok(());
        }
        if let Some(device) = self.pool.stores.device().top_device(self, key)?
            && let Some(root) = writable_root(&device, &self.pool.namespace)?
        {
            filesystem::thaw(&root)?;
            tracing::warn!(volume = self.pool.id(key), "thawed a volume that an interrupted copy left frozen");
        }
        Ok(files::remove(&mark)?)
    }

    /// The mark names the node that froze the volume, since only that node can thaw it.
    fn was_frozen_here(&self, key: &Key) -> Result<bool> {
        let node = files::read(&self.freeze_mark(key))?;
        Ok(node.is_some_and(|node| node.is_empty() || node == self.pool.node().as_str().as_bytes()))
    }

    pub fn freeze_mark(&self, key: &Key) -> PathBuf {
        self.join(FROZEN).join(key.to_string())
    }
}
