//! Directory and image volumes, and their snapshots, in one folder. `docs/architecture.md` shows the layout.

mod changes;
mod copy;
mod entry;
mod freeze;
mod image;
mod key;
mod marker;
mod record;
mod root;
mod sources;
mod volumes;
mod wish;
mod witness;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use key::{Key, Shelf};
use marker::Gate;
use root::Root;

use crate::host::Watchdog;
use crate::volume::{Error, NodeLabel, Queues, Result};

/// How long the pool's filesystem may take to answer before it counts as hung.
const HANG: Duration = Duration::from_secs(5);

/// Keeps nothing about volumes in memory and nothing open between operations.
#[derive(Clone)]
pub struct Pool {
    gate: Arc<Gate>,
    watchdog: Arc<Watchdog>,
    queues: Arc<Queues>,
}

impl Pool {
    /// `lasting_folder` is one outside the pool that outlasts the process, where the pool's existence is noted.
    pub fn new(path: PathBuf, node: NodeLabel, lasting_folder: Option<PathBuf>) -> Self {
        Self { gate: Arc::new(Gate::new(path, node, lasting_folder)), watchdog: Arc::default(), queues: Arc::default() }
    }

    /// Opens or makes the pool and undoes what a kill left. Rubbish may be large, so it goes in the background.
    pub fn recover(&self) -> Result<()> {
        self.root()?.thaw_all()?;
        let pool = self.clone();
        std::thread::spawn(move || {
            if let Err(error) = pool.root().and_then(|root| root.sweep()) {
                tracing::warn!(%error, "cannot clear the pool's temporary folders");
            }
        });
        Ok(())
    }

    fn root(&self) -> Result<Root<'_>> {
        let gate = self.gate.clone();
        let hung = || self.gate.unusable("its filesystem does not answer; check the disk or the server".into());
        let folder = self.watchdog.run(HANG, move || gate.open())?.ok_or_else(hung)??;
        Ok(Root { pool: self, _folder: folder })
    }

    fn id(&self, key: &Key) -> String {
        key.id(&self.gate.node)
    }

    /// `None` for an id that no pool gave out. Of another node's, this pool cannot tell whether it exists.
    fn key(&self, shelf: Shelf, id: &str) -> Result<Option<Key>> {
        match Key::from_id(shelf, id) {
            Some((_, owner)) if owner != self.gate.node => Err(Error::OwnerUnreachable { id: id.to_owned(), owner }),
            other => Ok(other.map(|(key, _)| key)),
        }
    }
}
