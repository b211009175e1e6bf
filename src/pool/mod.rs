//! Volumes and their snapshots, in one folder for each pool. `docs/architecture.md` shows the layout.

mod abilities;
mod account;
mod capture;
pub mod catalog;
mod changes;
pub mod checks;
mod contents;
mod controller;
mod describe;
mod encryption;
mod entry;
mod extra;
mod folder;
pub mod forgotten;
mod from_backup;
mod key;
mod marker;
mod metrics;
mod moves;
mod node;
mod open;
mod options;
mod pointer;
mod pools;
mod record;
pub mod reserve;
mod restore;
mod rulings;
mod scope;
mod scratch;
mod stats;
mod store;
mod superseded;
mod sync;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

pub use account::{Account, Headroom};
use entry::Entry;
pub use extra::ExtraPool;
pub use folder::Folder;
pub use key::{EntryKind, Key};
pub use marker::MARKER;
use marker::MarkerCheck;
pub use metrics::PoolMetrics;
pub use moves::{MoveError, Pass, Standing};
pub use node::{locate, mount_inside};
pub use open::NEARLY_FULL;
use open::OpenPool;
use options::VolumeOptions;
pub use pools::{KeyState, Pools};
use record::Record;
pub use scope::{Lock, Scope, try_kernel_lock};
use store::Stores;
pub use store::is_mount_of;
pub use sync::Wire;

use crate::host::lock::Sharing;
use crate::host::{Namespace, Watchdog};
use crate::volume::{Error, Jobs, KeyedLock, NodeLabel, PoolName, Restorer, Result, VolumeId};

/// How long the pool's filesystem may take to answer before it counts as hung.
const HANG: Duration = Duration::from_secs(5);

/// A FUSE client may keep attributes for a second, even when the kernel asks it afresh.
const CACHE_TIME: Duration = Duration::from_millis(1200);

/// Keeps nothing about volumes in memory and nothing open between operations.
#[derive(Clone)]
pub struct Pool {
    marker_check: Arc<MarkerCheck>,
    watchdog: Arc<Watchdog>,
    /// For reads of a volume, whose being slow says nothing of the pool.
    read_watchdog: Arc<Watchdog>,
    locks: Arc<KeyedLock>,
    abilities: Arc<abilities::Abilities>,
    stores: Stores,
    key_file: Option<Arc<Path>>,
    account: Arc<Account>,
    jobs: Arc<Jobs>,
    captures: Arc<capture::Captures>,
    restorer: Option<Arc<dyn Restorer>>,
    passes: Arc<moves::Passes>,
    /// Where this node's volumes are mounted.
    pub namespace: Namespace,
}

impl Pool {
    pub fn new(path: PathBuf, node: NodeLabel, scope: Arc<dyn Scope>, namespace: Namespace) -> Self {
        let marker_check = Arc::new(MarkerCheck::new(path, node, scope, None));
        Self {
            marker_check,
            watchdog: Arc::default(),
            read_watchdog: Arc::default(),
            locks: Arc::default(),
            abilities: Arc::default(),
            stores: Stores::OF_FOLDER,
            key_file: None,
            account: Arc::default(),
            jobs: Arc::default(),
            captures: Arc::default(),
            restorer: None,
            passes: Arc::default(),
            namespace,
        }
    }

    /// Another pool of this node. The two share their jobs and what locks an id, and nothing that can hang or fill.
    fn sibling(&self, marker_check: MarkerCheck, stores: Stores) -> Self {
        let (watchdog, read_watchdog, abilities) = Default::default();
        let (marker_check, account) = (marker_check.into(), self.account.like().into());
        Self { marker_check, watchdog, read_watchdog, abilities, stores, account, ..self.clone() }
    }

    pub fn with_key_file(self, key_file: Option<&Path>) -> Self {
        Self { key_file: key_file.map(Into::into), ..self }
    }

    pub fn name(&self) -> &PoolName {
        static DEFAULT: LazyLock<PoolName> = LazyLock::new(PoolName::default);
        self.marker_check.membership.as_ref().map_or(&DEFAULT, |membership| &membership.name)
    }

    /// The node's default pool, unless this is it.
    fn home(&self) -> Option<&Self> {
        self.marker_check.membership.as_ref().map(|membership| &membership.home)
    }

    pub fn with_account(self, account: Account) -> Self {
        Self { account: account.into(), ..self }
    }

    pub fn with_restorer(self, restorer: Option<Arc<dyn Restorer>>) -> Self {
        Self { restorer, ..self }
    }

    /// The pool's id, if it has been opened since start.
    pub fn known_id(&self) -> Option<String> {
        self.marker_check.known_id()
    }

    /// The node that this process runs on.
    pub fn node(&self) -> &NodeLabel {
        &self.marker_check.node
    }

    pub fn path(&self) -> &Path {
        &self.marker_check.path
    }

    /// Opens or makes the pool and undoes what a kill left. Leftover folders may be large, so they are removed in the
    /// background. A failed recovery is retried there too.
    fn recover(&self) -> Result<()> {
        let recover = |pool: &Self| pool.root()?.recover_stores();
        let outcome = recover(self);
        let (pool, mut has_recovered) = (self.clone(), outcome.is_ok());
        std::thread::spawn(move || {
            while !has_recovered {
                std::thread::sleep(HANG);
                has_recovered = recover(&pool).is_ok();
            }
            if let Err(error) = pool.root().and_then(|root| root.sweep().and(root.sweep_incoming())) {
                tracing::warn!(%error, "cannot clear the pool's temporary folders");
            }
        });
        outcome
    }

    /// Fails unless the folder holds the pool and its filesystem answers.
    pub fn open_folder(&self) -> Result<File> {
        let marker_check = self.marker_check.clone();
        self.watchdog.run(HANG, move || marker_check.open())?.ok_or_else(|| self.hung())?
    }

    fn hung(&self) -> Error {
        self.marker_check.unusable("its filesystem does not answer; check the disk or the server".into())
    }

    /// Runs work that can be put off, so it waits only briefly for the lock.
    pub fn while_locked(&self, key: &Key, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let root = self.root()?;
        let lock = root.lock_within(Duration::from_secs(2), key, Sharing::Exclusive)?;
        let outcome = lock.ok_or_else(|| Error::Busy(self.id(key))).and_then(|_lock| work());
        // Such work frees what a mount had taken.
        reserve::refill(&root.folder);
        outcome
    }

    fn root(&self) -> Result<OpenPool<'_>> {
        Ok(OpenPool { pool: self, folder: self.open_folder()? })
    }

    /// How long another node's write may take to show on this one.
    fn cache_time(&self) -> Duration {
        if self.owner().is_none() { CACHE_TIME } else { Duration::ZERO }
    }

    fn scope(&self) -> &dyn Scope {
        &*self.marker_check.scope
    }

    /// `None` for a shared pool.
    pub fn owner(&self) -> Option<&NodeLabel> {
        self.scope().owner()
    }

    fn id(&self, key: &Key) -> String {
        key.id(self.owner())
    }

    /// `None` for an id that this backend never gave out. Another node's id is an error, since this pool cannot tell
    /// whether that entry exists.
    fn key(&self, kind: EntryKind, id: &str) -> Result<Option<Key>> {
        match Key::from_id(kind, id) {
            Some((key, owner)) if owner.as_ref() == self.owner() => Ok(Some(key)),
            Some((_, Some(owner))) if self.owner().is_some() => Err(Error::NotAPeer(owner)),
            _ => Ok(None),
        }
    }

    fn volume_key(&self, id: &VolumeId) -> Result<Key> {
        self.key(EntryKind::Volumes, id.as_str())?.ok_or_else(|| Error::NoVolume(id.clone()))
    }
}
