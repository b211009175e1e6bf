//! Any backend's disk, seen through LUKS.

use std::ops::Range;

use secrecy::{ExposeSecret, SecretString};

use crate::host::filesystem::{Allocation, FormatOptions, FsType, XfsCommand};
use crate::host::luks::{self, Version};
use crate::host::{BlockDevice, Owner, device_mapper};
use crate::volume::{Disk, Error, PendingStep, Result, Size, ThinDisk, VolumeId};

/// The key of the CSI secret.
pub const PASSPHRASE: &str = "encryption-passphrase";

/// How one volume is encrypted.
pub struct Encryption<'a> {
    pub id: &'a VolumeId,
    /// For a disk that is still blank.
    pub version: Version,
    /// Of the mapping.
    pub name: String,
}

impl Encryption<'_> {
    /// The decrypted view, if it is open.
    pub fn find_open(&self, disk: &dyn Disk) -> Result<Option<BlockDevice>> {
        match device_mapper::open(&self.name)? {
            Some(mapping) if luks::lies_on(mapping.name(), disk.device()) => Ok(Some(mapping)),
            // It is left from before the disk was last detached.
            Some(stale) => {
                drop(stale);
                Ok(luks::close(&self.name).map(|()| None)?)
            }
            None => Ok(None),
        }
    }

    /// Opens the decrypted view, and encrypts the disk first if it is blank. `key` must be right even if the view is open
    /// already. If one of the `earlier` keys is right instead, `key` takes its place.
    pub fn unlock(&self, disk: &dyn Disk, key: &SecretString, earlier: &[SecretString]) -> Result<BlockDevice> {
        let (device, mut open) = (disk.device(), self.find_open(disk)?);
        device.forget_cache()?;
        if open.is_none() && !luks::is_finished(device)? {
            self.format(disk, key)?;
        }
        let mut try_key = || match open {
            Some(_) => luks::accepts(device, key).map(|is_right| open.take_if(|_| is_right)),
            None => luks::open(device, &self.name, key),
        };
        let mut mapping = try_key()?;
        for old in earlier {
            if mapping.is_none() && luks::change_key(device, old, key)? {
                tracing::info!(volume = %self.id, "changed the volume's key");
                mapping = try_key()?;
            }
        }
        mapping.ok_or_else(|| {
            self.unsuitable(match self.version {
                Version::One => "the passphrase does not unlock it; give the one that it was encrypted with",
                Version::Two => {
                    "the key does not unlock it; add its earlier key as a second line, in the secret or the key file"
                }
            })
        })
    }

    fn format(&self, disk: &dyn Disk, key: &SecretString) -> Result<()> {
        if key.expose_secret().starts_with('\n') {
            return Err(
                self.unsuitable("only a passphrase's first line counts, and that is empty; remove the empty line")
            );
        }
        if !disk.is_due(PendingStep::Format)? && !disk.is_blank()? {
            return Err(self.unsuitable(match (luks::is_on(disk.device().file())?, self.version) {
                (true, _) => "its LUKS header holds no key; restore the header from a backup, or use another volume",
                (false, Version::One) => {
                    "it holds unencrypted data, which encrypting would destroy; remove the passphrase"
                }
                (false, Version::Two) => {
                    "it holds data but has lost its LUKS header; restore it from a snapshot or a backup"
                }
            }));
        }
        disk.set_due(PendingStep::Format, true)?;
        luks::format(disk.device(), self.version, key)?;
        disk.set_due(PendingStep::Format, false)
    }

    fn unsuitable(&self, reason: &str) -> Error {
        Error::Unsuitable { id: self.id.clone(), reason: reason.into() }
    }
}

pub struct Decrypted {
    /// It is closed first, since it holds the disk.
    mapping: BlockDevice,
    disk: Box<dyn Disk>,
    /// Where the mapping starts on the disk.
    offset: u64,
}

impl Decrypted {
    pub fn new(mapping: BlockDevice, disk: Box<dyn Disk>) -> Result<Self> {
        let this = Self { offset: luks::data_offset(disk.device(), &mapping)?, mapping, disk };
        // One that another program opened may want its passphrase for this, and can be read all the same.
        if let Err(error) = this.fill_disk() {
            tracing::warn!(%error, "cannot grow a decrypted view to the size of its disk");
        }
        Ok(this)
    }

    fn fill_disk(&self) -> Result<()> {
        let is_short = self.offset + self.mapping.size()? < self.disk.device().size()?;
        Ok(if is_short { luks::resize(&self.mapping, self.disk.device()) } else { Ok(()) }?)
    }
}

impl Disk for Decrypted {
    fn device(&self) -> &BlockDevice {
        &self.mapping
    }

    fn encrypted_device(&self) -> Option<&BlockDevice> {
        Some(self.disk.device())
    }

    fn filesystem(&self) -> Option<FsType> {
        self.disk.filesystem()
    }

    fn format_options(&self) -> FormatOptions {
        self.disk.format_options()
    }

    fn xfs_command(&self) -> Option<&XfsCommand> {
        self.disk.xfs_command()
    }

    fn owner(&self) -> Owner {
        self.disk.owner()
    }

    fn owner_of_new_root(&self) -> Owner {
        self.disk.owner_of_new_root()
    }

    fn allocation(&self) -> Allocation {
        self.disk.allocation()
    }

    fn thin(&self) -> Option<&dyn ThinDisk> {
        self.disk.thin().map(|_| self as _)
    }

    fn restore_allocation(&self) -> Result<()> {
        self.disk.restore_allocation()
    }

    fn refresh_size(&self) -> Result<()> {
        self.disk.refresh_size().and_then(|()| self.fill_disk())
    }

    fn capacity(&self) -> Result<Size> {
        self.disk.capacity()
    }

    /// Zeros decrypt to noise, so it is the disk behind the header that must be blank.
    fn is_blank_from(&self, start: u64) -> Result<bool> {
        self.mapping.flush()?;
        self.disk.is_blank_from(self.offset + start)
    }

    fn is_due(&self, step: PendingStep) -> Result<bool> {
        match step {
            PendingStep::Format => self.disk.is_format_due_in(&self.mapping),
            other => self.disk.is_due(other),
        }
    }

    fn set_due(&self, step: PendingStep, due: bool) -> Result<()> {
        self.disk.set_due(step, due)
    }

    fn keep_attached(&self) -> Result<()> {
        self.disk.keep_attached()?;
        Ok(device_mapper::name_of(self.mapping.name()).map_or(Ok(()), |name| device_mapper::pin(&name))?)
    }
}

impl ThinDisk for Decrypted {
    fn ensure_room(&self, bytes: u64, purpose: &'static str) -> Result<()> {
        self.disk.thin().map_or(Ok(()), |thin| thin.ensure_room(bytes, purpose))
    }

    fn allocate(&self, ranges: &[Range<u64>], purpose: &'static str) -> Result<()> {
        let shifted: Vec<_> = ranges.iter().map(|range| range.start + self.offset..range.end + self.offset).collect();
        self.disk.thin().map_or(Ok(()), |thin| thin.allocate(&shifted, purpose))
    }

    fn release_unwritten(&self) -> Result<()> {
        self.disk.thin().map_or(Ok(()), ThinDisk::release_unwritten)
    }
}
