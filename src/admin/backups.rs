//! Backups as an operator wants to see them.

use super::{Admin, Inventory};
use crate::volume::{Backup, BackupId, Result};

impl Admin {
    /// Oldest first.
    pub(super) async fn list_backups(&self, of: Option<&str>) -> Result<BackupList> {
        let manager = self.backups.manager()?;
        let catalog = manager.catalog().await?;
        let items = match of {
            Some(named) => manager.of_volume(catalog.backups, named)?,
            None => catalog.backups,
        };
        let unreadable = |id| format!("the snapshot {id} cannot be read; run `stowage backup check`");
        Ok(BackupList {
            inventory: Inventory { items, gaps: catalog.damaged.iter().map(unreadable).collect() },
            damaged: catalog.damaged,
        })
    }
}

#[derive(serde::Serialize, serde::Deserialize)]
pub struct BackupList {
    pub inventory: Inventory<Backup>,
    pub damaged: Vec<BackupId>,
}
