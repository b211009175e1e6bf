//! Finds backups by what people and orchestrators call them.

use std::collections::BTreeSet;

use super::Manager;
use crate::restic::Lane;
use crate::restic::protocol::{BackupList, Delete, List};
use crate::volume::{Backup, BackupError, BackupId, Description, Error, ErrorKind, Result, Snapshot, VolumeId};

impl Manager {
    /// Those of all drivers. It is empty until the repository has been made.
    pub async fn catalog(&self) -> Result<BackupList> {
        match self.repository()?.ask(Lane::Quick, List).await {
            Err(error) if matches!(BackupError::behind(&error), Some(BackupError::NoRepository(_))) => {
                Ok(BackupList::default())
            }
            other => other,
        }
    }

    /// A later volume of the same name has the same id, and may be someone else's.
    pub(super) async fn is_of(&self, backup: &Backup, id: &VolumeId) -> Result<bool> {
        match self.inner.get(id.clone()).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(backup.of.volume == *id),
            volume => Ok(self.series(&volume?) == backup.of.series),
        }
    }

    pub async fn delete(&self, ids: Vec<BackupId>) -> Result<()> {
        self.repository()?.ask(Lane::Quick, Delete(ids)).await
    }

    /// `named` is the start of a backup's id, or a volume's name, claim or id for its latest.
    pub async fn find(&self, named: &str) -> Result<Backup> {
        let (BackupList { backups, damaged }, named) = (self.catalog().await?, named.trim());
        if let Some(id) = damaged.first().filter(|_| !backups.iter().any(|backup| backup.id.goes_by(named))) {
            let problem =
                format!("its snapshot {id} cannot be read, so only a backup's id is sure to mean what you want");
            return Err(BackupError::Damaged(problem).into());
        }
        self.pick(backups, named)
    }

    pub(super) fn pick(&self, backups: Vec<Backup>, named: &str) -> Result<Backup> {
        if let Some(backup) = backups.iter().find(|backup| backup.id.goes_by(named.trim())) {
            return Ok(backup.clone());
        }
        let latest = self.of_volume(backups, named)?.into_iter().max_by_key(Backup::recency);
        latest.ok_or_else(|| Error::NoneNamed { what: "backup", named: named.trim().into() })
    }

    /// The backups of all volumes that have gone by this name, oldest first. Those of this driver hide another's.
    pub fn of_volume(&self, mut backups: Vec<Backup>, named: &str) -> Result<Vec<Backup>> {
        let named = named.trim();
        backups.retain(|backup| backup.of.goes_by(named));
        if backups.iter().any(|backup| backup.of.driver == self.driver) {
            backups.retain(|backup| backup.of.driver == self.driver);
        }
        // A claim's name alone may be that of claims in several namespaces.
        let is_short = |backup: &&Backup| backup.of.volume_name != named && backup.of.volume.as_str() != named;
        let meant: BTreeSet<_> =
            backups.iter().map(|it| (&it.of.driver, Some(it).filter(is_short).map(|it| it.of.label()))).collect();
        if meant.len() > 1 {
            let last_of = |(driver, label): (&String, Option<&str>)| {
                let last = backups
                    .iter()
                    .rfind(|it| it.of.driver == *driver && label.is_none_or(|label| label == it.of.label()));
                last.map(|it| format!("{} ({} of {driver})", it.id, it.of.label()))
            };
            let ids = meant.into_iter().filter_map(last_of).collect::<Vec<_>>().join(", ");
            return Err(Error::Ambiguous { what: "volume with backups", named: named.into(), ids });
        }
        Ok(backups)
    }
}

pub(super) fn as_snapshot(Backup { id, of, created, .. }: Backup) -> Snapshot {
    let description = Description { name: of.name, claim: of.claim, kind: Some(of.kind), ..Description::default() };
    Snapshot { id: id.snapshot_id(), source: of.volume, size: of.size_bytes, created: created.into(), description }
}
