//! Filling a new volume from a backup, and putting a volume back to one.

use std::sync::Arc;

use super::changes::check_wanted;
use super::{Key, OpenPool, Record, VolumeOptions, options};
use crate::host::Progress;
use crate::host::lock::Sharing;
use crate::volume::{
    Backup, BackupError, BackupId, Capability, Error, Format, Requirements, Result, Size, VolumeId, VolumeSpec, WriteFn,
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
        let options = &options.clone().for_ciphertext(backup.is_ciphertext());
        self.build_from_stream(key, spec, options, (backup.format, write), || check_wanted(progress)).map(drop)
    }

    /// The volume keeps its type, and its data may be damaged or missing.
    pub(super) fn restore_from_backup(&self, id: &VolumeId, backup: &BackupId, progress: &Arc<Progress>) -> Result<()> {
        // Opening may wait its turn, and the volume stays free meanwhile.
        let (backup, write) = self.open_backup(backup, progress)?;
        let (is_ciphertext, Backup { id: backup, format, filesystem, of, .. }) = (backup.is_ciphertext(), backup);
        let (volume, _lock) = self.lock_for_restore(id)?;
        let old = volume.record.clone();
        let record = match (format, old.kind.is_device()) {
            (Format::Files, _) if old.is_block => return Err(BackupError::FilesAsBlock(backup).into()),
            (Format::Files, true) => Record { filesystem: old.filesystem.or(filesystem), ..old },
            (Format::Files, false) => old,
            (Format::Image, false) => return Err(BackupError::ImageAsDirectory(backup).into()),
            (Format::Image, true) if old.encrypted && !is_ciphertext => return Err(options::plain_image()),
            (Format::Image, true) => {
                let size = Size(old.size.max(of.size_bytes).0.next_multiple_of(volume.store.size_step()?));
                let sector_bytes = volume.store.sector_bytes(self, false)?;
                Record { size, sector_bytes, encrypted: is_ciphertext, ..old }.for_store(volume.store.properties())
            }
        };
        let capabilities = vec![if record.is_block { Capability::block() } else { Capability::mount(None) }];
        let options = VolumeOptions::parse(Requirements { capabilities, parameters: Default::default() }, self.pool)?;
        self.replace_data(&volume, record, progress, |draft, grant| {
            grant.spend(|| volume.store.create(self, draft))?;
            volume.store.write(self, draft, &options, format, write)
        })
    }

    fn open_backup(&self, id: &BackupId, progress: &Arc<Progress>) -> Result<(Backup, WriteFn)> {
        let unable = || Error::from(BackupError::NodeCannot(self.pool.node().clone()));
        self.pool.restorer.as_ref().ok_or_else(unable)?.open(id, progress)
    }
}
