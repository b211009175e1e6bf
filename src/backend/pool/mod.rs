//! Directory and image volumes, and their snapshots, in one folder. `docs/architecture.md` shows the layout.

pub mod catalog;
mod census;
mod changes;
pub mod checkup;
mod copy;
mod entry;
pub mod forgotten;
mod freeze;
mod image;
mod key;
mod marker;
mod namespace;
mod record;
pub mod reserve;
mod room;
mod root;
mod rulings;
mod scope;
mod sources;
mod transfer;
mod volumes;
mod wish;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use census::{Census, Tally};
pub use key::{Key, Shelf};
use marker::Gate;
pub use namespace::{CONTESTED_MARK, NAMESPACE_FOLDER};
pub use root::FOLDERS;
use root::Root;
pub use scope::{Lock, Scope, try_kernel_lock};
pub use transfer::{Draft, Filling, Reading};

use crate::host::lock::Sharing;
use crate::host::{Namespace, Watchdog};
use crate::volume::{Error, NodeLabel, Queues, Result};

/// How long the pool's filesystem may take to answer before it counts as hung.
const HANG: Duration = Duration::from_secs(5);

/// Keeps nothing about volumes in memory and nothing open between operations.
#[derive(Clone)]
pub struct Pool {
    gate: Arc<Gate>,
    watchdog: Arc<Watchdog>,
    queues: Arc<Queues>,
    /// Where this node's volumes are mounted.
    pub namespace: Namespace,
}

impl Pool {
    /// `node` is the one that this process runs on.
    pub fn new(path: PathBuf, node: NodeLabel, scope: Arc<dyn Scope>, namespace: Namespace) -> Self {
        Self {
            gate: Arc::new(Gate::new(path, node, scope)),
            watchdog: Arc::default(),
            queues: Arc::default(),
            namespace,
        }
    }

    /// The pool's id, if it has been opened since start.
    pub fn known_id(&self) -> Option<String> {
        self.gate.known_id()
    }

    /// The node that this process runs on.
    pub fn node(&self) -> &NodeLabel {
        &self.gate.node
    }

    pub fn path(&self) -> &Path {
        &self.gate.path
    }

    /// Opens or makes the pool and undoes what a kill left. Rubbish may be large, so it goes in the background, as
    /// does the rest if the pool cannot be opened yet.
    pub fn recover(&self) -> Result<()> {
        let thawed = self.root().and_then(|root| root.thaw_all());
        let (pool, mut is_thawed) = (self.clone(), thawed.is_ok());
        std::thread::spawn(move || {
            while !is_thawed {
                std::thread::sleep(HANG);
                is_thawed = pool.root().and_then(|root| root.thaw_all()).is_ok();
            }
            if let Err(error) = pool.root().and_then(|root| root.sweep()) {
                tracing::warn!(%error, "cannot clear the pool's temporary folders");
            }
        });
        thawed
    }

    /// Fails unless the folder holds the pool and its filesystem answers.
    pub fn open_folder(&self) -> Result<File> {
        let gate = self.gate.clone();
        let hung = || self.gate.unusable("its filesystem does not answer; check the disk or the server".into());
        self.watchdog.run(HANG, move || gate.open())?.ok_or_else(hung)?
    }

    /// For work that can be put off, and so does not wait long for the lock.
    pub fn while_locked(&self, key: &Key, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let root = self.root()?;
        let lock = root.lock_within(Duration::from_secs(2), key, Sharing::Exclusive)?;
        let outcome = lock.ok_or_else(|| Error::Busy(self.id(key))).and_then(|_lock| work());
        // Such work frees what a mount had taken.
        reserve::refill(&root.folder);
        outcome
    }

    fn root(&self) -> Result<Root<'_>> {
        Ok(Root { pool: self, folder: self.open_folder()? })
    }

    fn scope(&self) -> &dyn Scope {
        &*self.gate.scope
    }

    fn owner(&self) -> Option<&NodeLabel> {
        self.scope().owner()
    }

    fn id(&self, key: &Key) -> String {
        key.id(self.owner())
    }

    /// `None` for an id that this backend never gave out. Of another node's, this pool cannot tell whether it exists.
    fn key(&self, shelf: Shelf, id: &str) -> Result<Option<Key>> {
        match Key::from_id(shelf, id) {
            Some((key, owner)) if owner.as_ref() == self.owner() => Ok(Some(key)),
            Some((_, Some(owner))) if self.owner().is_some() => Err(Error::NotAPeer(owner)),
            _ => Ok(None),
        }
    }
}
