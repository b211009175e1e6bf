//! Filling a new volume from a backup, and putting a volume back to one.

use std::sync::Arc;

use super::changes::check_wanted;
use super::{Key, OpenPool, Record, VolumeOptions};
use crate::host::Progress;
use crate::host::lock::Sharing;
use crate::volume::{
    Backup, BackupError, BackupId, Capability, Error, Format, Requirements, Result, VolumeId, VolumeSpec, WriteFn,
};

impl OpenPool<'_> {
    /// The controller has made `spec` fit the backup.
    pub(super) fn create_from_backup(
        &self,
        key: &Key,
        spec: &VolumeSpec,
        options: &VolumeOptions,
        id: &BackupId,
        progress: &Arc<Progress>,
    ) -> Result<()> {
        let _lock = self.lock(key, Sharing::Exclusive)?;
        if self.made_earlier(key, spec, options)?.is_some() {
            return Ok(());
        }
        let (backup, write) = self.open_backup(id, progress)?;
        self.build_from_stream(key, spec, options, (backup.format, write), || check_wanted(progress)).map(drop)
    }

    /// The volume keeps its type, and its data may be damaged or missing.
    pub(super) fn restore_from_backup(&self, id: &VolumeId, backup: &BackupId, progress: &Arc<Progress>) -> Result<()> {
        // Opening may wait its turn, and the volume stays free meanwhile.
        let (Backup { id: backup, format, filesystem, of, .. }, write) = self.open_backup(backup, progress)?;
        let (volume, _lock) = self.lock_for_restore(id)?;
        let old = volume.record.clone();
        let record = match (format, old.kind.is_device()) {
            (Format::Files, _) if old.is_block => return Err(BackupError::FilesAsBlock(backup).into()),
            (Format::Files, true) => Record { filesystem: old.filesystem.or(filesystem), ..old },
            (Format::Files, false) => old,
            (Format::Image, false) => return Err(BackupError::ImageAsDirectory(backup).into()),
            (Format::Image, true) => Record { size: old.size.max(of.size_bytes), sector_bytes: None, ..old },
        };
        let capabilities = vec![if record.is_block { Capability::block() } else { Capability::mount(None) }];
        let options = VolumeOptions::parse(Requirements { capabilities, parameters: Default::default() }, self.pool)?;
        self.replace_data(&volume, record, progress, |draft| volume.store.write(self, draft, &options, format, write))
    }

    fn open_backup(&self, id: &BackupId, progress: &Arc<Progress>) -> Result<(Backup, WriteFn)> {
        let unable = || Error::from(BackupError::NodeCannot(self.pool.node().clone()));
        self.pool.restorer.as_ref().ok_or_else(unable)?.open(id, progress)
    }
}
