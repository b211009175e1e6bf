//! The devices of an attached image: its loop device and, where the kernel has device-mapper, a mapping over that.
//! An encrypted one has its decrypted view on top.

use crate::host::device_mapper::{self, Mapping};
use crate::host::filesystem::Allocation;
use crate::host::lock::Sharing;
use crate::host::loop_device::{self, LoopDevice};
use crate::host::{BlockDevice, block_device, luks};
use crate::pool::{Key, OpenPool};
use crate::volume::Result;

/// Each is closed before the one that it holds.
pub struct Devices {
    pub decrypted: Option<BlockDevice>,
    pub mapping: Option<Mapping>,
    pub base: LoopDevice,
}

impl Devices {
    /// The one that is mounted.
    pub fn top(&self) -> &BlockDevice {
        self.decrypted.as_ref().unwrap_or(self.stored())
    }

    pub fn into_top(self) -> BlockDevice {
        self.decrypted.or(self.mapping.map(Mapping::into_device)).unwrap_or_else(|| self.base.into_device())
    }

    /// The topmost that has the image's bytes.
    pub fn stored(&self) -> &BlockDevice {
        self.mapping.as_ref().map_or(self.base.device(), Mapping::device)
    }

    /// A mapping cannot go under a device that is in use, such as one that an earlier release mounted.
    pub fn map_if_unused(&mut self, allocation: Allocation) -> Result<()> {
        let base = self.base.device();
        if self.mapping.is_none() && !self.base.is_pinned()? && !base.is_held_exclusively()? {
            let unmapped = |error: &_| tracing::debug!(%error, "using an image without device-mapper");
            self.mapping = Mapping::create(base, allocation).inspect_err(unmapped).ok();
        }
        Ok(())
    }

    /// Takes up the image's size, and undoes what a killed copy left of its snapshot.
    pub fn refresh(&self, image_bytes: u64) -> Result<()> {
        if self.base.device().size()? < image_bytes {
            self.base.refresh_size()?;
        }
        Ok(self.mapping.iter().try_for_each(|mapping| mapping.reset(self.base.device()))?)
    }

    /// Keeps them until they are released, though nothing has them open.
    pub fn pin(&self) -> Result<()> {
        self.base.pin()?;
        Ok(self.mapping.iter().try_for_each(Mapping::pin)?)
    }
}

impl OpenPool<'_> {
    /// The caller holds the volume's lock, so a mapping that is suspended was left so, and is resumed.
    pub(super) fn devices(&self, key: &Key) -> Result<Option<Devices>> {
        let Some(base) = self.own_loop_device(key)? else { return Ok(None) };
        let mut devices = Devices { decrypted: None, mapping: Mapping::find(base.device())?, base };
        devices.decrypted = luks::open_over(devices.stored())?;
        devices.refresh(0).map(|()| Some(devices))
    }

    pub(super) fn reset_mappings(&self) -> Result<()> {
        let key_under = |device: &String| {
            let image = loop_device::backing_file(&device_mapper::under(device)?)?;
            Key::of_volume(image.parent()?.file_name()?.to_str()?)
        };
        let reset = |key: Key| {
            let reset = self.lock(&key, Sharing::Exclusive).and_then(|_lock| self.devices(&key).map(drop));
            reset.inspect_err(|error| tracing::error!(volume = self.pool.id(&key), %error, "cannot check that a volume is not suspended"))
        };
        // A kill may have left the decrypted view of an image that was being filled.
        let is_draft = |device: &&String| {
            let image = device_mapper::under(device).and_then(|lower| loop_device::backing_file(&lower));
            image.is_some_and(|image| image.ancestors().nth(2).is_some_and(|folder| folder.ends_with("tmp")))
        };
        let devices = block_device::names()?;
        let released = devices.iter().filter(is_draft).map(|device| Ok(luks::release_over(device)?));
        devices.iter().filter_map(key_under).map(reset).chain(released).fold(Ok(()), Result::and)
    }
}
