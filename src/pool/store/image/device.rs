//! Image volumes as block devices.
//!
//! An image has one loop device at most. The open file behind that device holds an `flock`, which the kernel keeps
//! for as long as the device lives, whether or not stowage does.

use std::fs::{File, TryLockError};
use std::os::fd::AsFd;

use super::image_path;
use super::mapping::Devices;
use crate::host::filesystem::{Allocation, FormatOptions, FsType};
use crate::host::image::read_no_further;
use crate::host::loop_device::{self, LoopDevice};
use crate::host::mount::Mount;
use crate::host::{self, BlockDevice, Context, Owner, discards, files, tree};
use crate::pool::store::Store;
use crate::pool::{Entry, HANG, Key, Lock, OpenPool, Pool};
use crate::volume::{Disk, Error, PendingStep, Result, Size, ThinDisk, digest};

const UNSEEN_USER: &str = "through a loop device that this node has not mounted";

impl Pool {
    /// Marks the loop devices of this pool and node. `None` until the pool has been opened.
    fn loop_tag(&self) -> Option<String> {
        // A shared filesystem gets another device number when it is mounted anew, and a local pool another id when
        // its marker is replaced.
        let pool = if self.owner().is_some() { self.marker_check.known_place()?.to_string() } else { self.known_id()? };
        Some(format!("stowage:{}", digest(&format!("{pool} {}", self.node()))))
    }

    /// Works without the pool's filesystem, which may be hung or gone.
    pub(super) fn release_image(&self, key: &Key) -> Result<()> {
        // A search reads every loop device of the machine, and a volume whose data is a folder has none.
        let entry = self.path().join(key.path());
        let is_folder = |store: &dyn Store| files::is_cached_folder(&entry.join(store.properties().content_name));
        if self.stores.all().any(is_folder) {
            return Ok(());
        }
        discards::remove_free_devices_soon();
        self.loop_tag().map_or(Ok(()), |tag| Ok(loop_device::release_unused(&image_path(key), &tag, &self.namespace)?))
    }
}

impl OpenPool<'_> {
    pub(super) fn own_loop_device(&self, key: &Key) -> Result<Option<LoopDevice>> {
        Ok(LoopDevice::find(&image_path(key), &self.pool.loop_tag().unwrap_or_default())?)
    }

    /// The caller holds the volume's lock, and hands it over as `lock`.
    pub(super) fn attach(&self, volume: Entry, lock: impl Send + 'static) -> Result<Image> {
        self.thaw_if_left_frozen(&volume.key)?;
        let image = volume.open_image()?;
        read_no_further(&image);
        let mut devices = match self.devices(&volume.key)? {
            // A node that was forgotten and has returned still has its device.
            Some(devices) => self.check_not_used_elsewhere(&volume).map(|()| devices)?,
            None => Devices { decrypted: None, mapping: None, base: self.new_loop_device(&volume)? },
        };
        devices.refresh(image.metadata().doing(|| format!("measure the image of {}", volume.id))?.len())?;
        devices.map_if_unused(volume.allocation())?;
        Ok(Image { volume, image, devices, _lock: Box::new(lock) })
    }

    fn new_loop_device(&self, volume: &Entry) -> Result<LoopDevice> {
        let (tag, sector_bytes) = (self.pool.loop_tag().unwrap_or_default(), volume.record.sector_bytes);
        let sector_bytes = sector_bytes.unwrap_or(loop_device::SECTOR_BYTES);
        let attached = LoopDevice::attach(&self.sole_user(volume)?, &tag, sector_bytes, volume.allocation())?;
        volume.guard_reservation(&attached);
        Ok(attached)
    }

    pub(super) fn check_images_work(&self) -> Result<()> {
        if Mount::holding(self.folder.as_fd())?.is_smb() {
            return Err(Error::NoImagesOnSmb(self.pool.path().to_owned()));
        }
        self.pool.scope().check_images_are_safe()
    }

    /// A lock that is free does not show that another node has stopped writing: a partition may have taken it away.
    pub(super) fn sole_user(&self, volume: &Entry) -> Result<File> {
        self.check_images_work()?;
        self.check_not_used_elsewhere(volume)?;
        let image = volume.open_image()?;
        if try_flock(&image)? {
            return Ok(image);
        }
        Err(Error::InUse { id: volume.volume_id()?, place: UNSEEN_USER.into() })
    }

    fn check_not_used_elsewhere(&self, volume: &Entry) -> Result<()> {
        let Some(place) = self.pool.scope().use_elsewhere(&volume.key)? else { return Ok(()) };
        Err(Error::InUse { id: volume.volume_id()?, place })
    }

    /// NFS 4 refuses all I/O under a lock that was lost. Nothing else shows that for a raw device, and ext4 records no
    /// error until it next needs its journal. A read that is merely slow is no failure.
    pub(super) fn failure_of_image(&self, key: &Key) -> Result<Option<String>> {
        let Some(attached) = self.own_loop_device(key)? else { return Ok(None) };
        let has_failed = self.pool.read_watchdog.run(HANG, move || attached.device().fails_to_read())?;
        let problem = "its image cannot be read or written, as when this node has lost its lock; restart the workload";
        Ok((has_failed == Some(true)).then(|| problem.into()))
    }

    /// Where the volume's image is in use, once any device that a kill left behind is gone.
    pub(super) fn place_of_image_use(&self, key: &Key) -> Result<Option<String>> {
        let path = self.join(image_path(key));
        let opened = files::absent_as_none(File::options().read(true).write(true).open(&path));
        let Some(image) = opened.doing(|| format!("open {path:?}"))? else { return Ok(None) };
        self.thaw_if_left_frozen(key)?;
        // To a process that cannot see the node's mounts, every device looks unused.
        if self.pool.scope().serves_node() {
            self.pool.release_image(key)?;
        }
        if let Some(attached) = self.own_loop_device(key)? {
            let shows_it = |mount: &Mount| mount.shows_device(attached.device().name());
            if let Some(mount) = self.pool.namespace.mounts_covering(shows_it)?.iter().find(|mount| shows_it(mount)) {
                return Ok(Some(format!("at {:?}", mount.point)));
            }
        }
        Ok((!try_flock(&image)? || loop_device::is_attached(&path, &image)?).then(|| UNSEEN_USER.into()))
    }
}

impl Entry {
    fn guard_reservation(&self, attached: &LoopDevice) {
        if self.record.preallocate
            && let Err(error) = discards::turn_off(attached.device())
        {
            tracing::warn!(volume = self.id, %error, "an fstrim may undo the reservation; give stowage a writable /sys");
        }
    }
}

/// Waits a moment, because a device that is going away still holds the lock.
fn try_flock(image: &File) -> Result<bool> {
    Ok(host::wait_briefly(|| match image.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(cause)) => Err(cause).doing(|| "lock the volume's image".into()),
    })?)
}

pub struct Image {
    volume: Entry,
    image: File,
    devices: Devices,
    _lock: Lock,
}

impl Disk for Image {
    fn device(&self) -> &BlockDevice {
        self.devices.stored()
    }

    fn filesystem(&self) -> Option<FsType> {
        self.volume.record.filesystem
    }

    fn owner(&self) -> Owner {
        self.volume.record.owner
    }

    fn owner_of_new_root(&self) -> Owner {
        self.volume.owner_of_new_root()
    }

    fn format_options(&self) -> FormatOptions {
        self.volume.format_options()
    }

    fn allocation(&self) -> Allocation {
        self.volume.allocation()
    }

    fn thin(&self) -> Option<&dyn ThinDisk> {
        Some(&self.volume)
    }

    fn restore_allocation(&self) -> Result<()> {
        if self.volume.record.preallocate { self.volume.extend(&self.image) } else { Ok(()) }
    }

    fn capacity(&self) -> Result<Size> {
        Ok(Size(self.device().size()?))
    }

    fn is_blank_from(&self, start: u64) -> Result<bool> {
        self.device().flush()?;
        Ok(tree::is_blank_from(&self.image, start)?)
    }

    fn is_due(&self, step: PendingStep) -> Result<bool> {
        self.volume.is_due(step)
    }

    fn set_due(&self, step: PendingStep, due: bool) -> Result<()> {
        self.volume.set_due(step, due)
    }

    fn keep_attached(&self) -> Result<()> {
        // Before Linux 6.9, changing a loop device's flags turns its discards on again.
        self.devices.pin().map(|()| self.volume.guard_reservation(&self.devices.base))
    }
}
