//! A folder whose server may never answer, as under a hard NFS mount. A backup must then fail, and not wait unseen.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rustic_core::Id;

use super::folder::Folder;
use super::{Kind, Storage};
use crate::host::Watchdog;
use crate::volume::{BackupError, Result};

/// Longer than the grace period of an NFS server that has restarted.
const SILENCE: Duration = Duration::from_secs(120);

pub struct Watched {
    folder: Arc<Folder>,
    watchdog: Watchdog,
}

impl Watched {
    pub fn new(folder: Folder) -> Self {
        Self { folder: folder.into(), watchdog: Watchdog::default() }
    }

    fn run<T: Send + 'static>(
        &self,
        timeout: Duration,
        work: impl FnOnce(&Folder) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let folder = self.folder.clone();
        self.watchdog.run(timeout, move || work(&folder))?.unwrap_or_else(|| {
            let (place, cause) = (self.folder.0.display().to_string(), "its filesystem does not answer".into());
            Err(BackupError::Unreachable { place, cause }.into())
        })
    }
}

impl Storage for Watched {
    fn create(&self) -> Result<()> {
        self.run(SILENCE, Folder::create)
    }

    /// Listing the packs takes a call for each.
    fn list(&self, kind: Kind) -> Result<Vec<(Id, u32)>> {
        self.run(if kind == Kind::Pack { 15 * SILENCE } else { SILENCE }, move |folder| folder.list(kind))
    }

    fn read(&self, kind: Kind, &id: &Id, range: Option<Range<u32>>) -> Result<Option<Bytes>> {
        self.run(SILENCE, move |folder| folder.read(kind, &id, range))
    }

    fn write(&self, kind: Kind, &id: &Id, content: Bytes) -> Result<()> {
        self.run(SILENCE, move |folder| folder.write(kind, &id, content))
    }

    fn remove(&self, kind: Kind, &id: &Id) -> Result<()> {
        self.run(SILENCE, move |folder| folder.remove(kind, &id))
    }

    fn tidy(&self) -> Result<()> {
        self.run(SILENCE, Folder::tidy)
    }
}
