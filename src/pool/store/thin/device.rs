//! Logical volumes as block devices.
//!
//! A workload gets a mapping over its logical volume. LVM freezes only a filesystem that lies directly on one, and fails
//! if that is frozen already. This way every filesystem is stowage's to freeze, under encryption or not.

use super::{ThinPool, activate};
use crate::host::device_mapper::{self, Mapping};
use crate::host::filesystem::{Allocation, FormatOptions, FsType};
use crate::host::lvm::LogicalVolume;
use crate::host::mount::Mount;
use crate::host::{self, BlockDevice, Namespace, Owner, block_device, loop_device, luks, zeros};
use crate::pool::{Entry, Key, Lock, OpenPool};
use crate::volume::{Disk, Error, PendingStep, Result, Size};

const PREFIX: &str = "stowage_";

/// It has no dash, which device-mapper's name for the volume would double.
pub fn name_prefix(key: &Key) -> String {
    format!("{PREFIX}{}_", key.to_string().replace('-', "_"))
}

/// The key in the name of one of stowage's logical volumes.
pub fn key_in(name: &str) -> Option<Key> {
    Key::parse_any(&name.strip_prefix(PREFIX)?.rsplit_once('_')?.0.replace('_', "-"))
}

/// The logical volume that a device is, if it is one of stowage's.
fn volume_of(device: &str) -> Option<LogicalVolume> {
    let mapping = device_mapper::name_of(device)?;
    let (group, name) = mapping.rsplit_once('-').filter(|(_, name)| key_in(name).is_some())?;
    Some(LogicalVolume { group: group.replace("--", "-"), name: name.into() })
}

pub fn is_mount_of(key: &Key, mount: &Mount) -> bool {
    mount.base_device().and_then(|device| key_in(&volume_of(&device)?.name)).as_ref() == Some(key)
}

/// The active logical volumes of stowage's in the group, each with the kernel's name for it.
fn active(thin_pool: &ThinPool) -> Result<impl Iterator<Item = (String, LogicalVolume)>> {
    let all = block_device::names()?.into_iter().filter_map(|device| Some((volume_of(&device)?, device)));
    Ok(all.filter(|(volume, _)| volume.group == thin_pool.volume.group).map(|(volume, device)| (device, volume)))
}

fn active_for(thin_pool: &ThinPool, key: &Key) -> Result<impl Iterator<Item = (String, LogicalVolume)>> {
    Ok(active(thin_pool)?.filter(|(_, volume)| key_in(&volume.name).as_ref() == Some(key)))
}

/// Each is closed before the one that it holds.
pub struct Devices {
    decrypted: Option<BlockDevice>,
    pub mapping: Mapping,
    pub base: BlockDevice,
}

impl Devices {
    /// The caller holds the volume's lock.
    pub fn open(volume: &Entry) -> Result<Self> {
        let base = activate(volume)?;
        let mapping = match Mapping::find(&base)? {
            Some(mapping) => mapping.reset(&base).map(|()| mapping)?,
            None if base.is_held_exclusively()? => {
                return Err(Error::InUse { id: volume.volume_id()?, place: format!("as {base}, not through stowage") });
            }
            None => Mapping::create(&base, Allocation::Sparse)?,
        };
        Ok(Self { decrypted: luks::open_over(mapping.device())?, mapping, base })
    }

    /// `None` unless it has its mapping.
    pub fn find(thin_pool: &ThinPool, key: &Key) -> Result<Option<Self>> {
        for (_, volume) in active_for(thin_pool, key)? {
            let Some(base) = volume.open_if_active()? else { continue };
            let Some(mapping) = Mapping::find(&base)? else { continue };
            return Ok(Some(Self { decrypted: luks::open_over(mapping.device())?, mapping, base }));
        }
        Ok(None)
    }

    /// The one that is mounted.
    pub fn top(&self) -> &BlockDevice {
        self.decrypted.as_ref().unwrap_or(self.mapping.device())
    }

    pub fn into_top(self) -> BlockDevice {
        self.decrypted.unwrap_or_else(|| self.mapping.into_device())
    }
}

fn mount_of(device: &str, namespace: &Namespace) -> Result<Option<Mount>> {
    let shows_it = |mount: &Mount| mount.shows_device(device);
    Ok(namespace.mounts_covering(shows_it)?.iter().find(|mount| shows_it(mount)).cloned())
}

pub fn release(thin_pool: &ThinPool, key: &Key, namespace: &Namespace) -> Result<()> {
    for (device, volume) in active_for(thin_pool, key)? {
        let mapping = device_mapper::over(&device);
        if let Some(mapping) = &mapping {
            loop_device::release_unused_views(luks::over(mapping).as_ref().unwrap_or(mapping), namespace)?;
        }
        if mount_of(&device, namespace)?.is_none() {
            mapping.iter().try_for_each(|mapping| luks::release_over(mapping))?;
            device_mapper::remove_once_closed(&device)?;
            device_mapper::remove_when_closed(&volume.mapping_name())?;
            device_mapper::wait_until_unmapped(&device)?;
        }
    }
    Ok(())
}

pub fn place_of_use(pool: &OpenPool, thin_pool: &ThinPool, key: &Key) -> Result<Option<String>> {
    pool.thaw_if_left_frozen(key)?;
    // To a process that cannot see the node's mounts, every device looks unused.
    if pool.pool.scope().serves_node() {
        release(thin_pool, key, &pool.pool.namespace)?;
    }
    for (device, volume) in active_for(thin_pool, key)? {
        if let Some(mount) = mount_of(&device, &pool.pool.namespace)? {
            return Ok(Some(format!("at {:?}", mount.point)));
        }
        if volume.open_if_active()?.map(|open| open.is_held_exclusively()).transpose()? == Some(true) {
            return Ok(Some(format!("through {volume}, which this node has not mounted")));
        }
    }
    Ok(None)
}

/// For a volume that no workload has, but that a reader may.
pub fn wait_until_inactive(volume: &LogicalVolume) -> Result<()> {
    if let Some(device) = volume.device_name()? {
        device_mapper::over(&device).iter().try_for_each(|mapping| luks::release_over(mapping))?;
        device_mapper::remove_once_closed(&device)?;
        device_mapper::remove_when_closed(&volume.mapping_name())?;
    }
    let is_gone = host::wait_briefly(|| Ok(volume.device_name()?.is_none()))?;
    is_gone.then_some(()).ok_or_else(|| Error::Busy(volume.to_string()))
}

/// The end of a container also ends its `lvm`, which may have been between a suspend and a resume. LVM's own lock
/// keeps this from resuming what a running command has suspended.
pub fn resume_all(thin_pool: &ThinPool) -> Result<()> {
    let layers = ["-tpool", "_tdata", "_tmeta"].map(|layer| format!("{}{layer}", thin_pool.volume.mapping_name()));
    let is_layer = |device: &String| device_mapper::name_of(device).is_some_and(|name| layers.contains(&name));
    if block_device::names()?.iter().any(|device| is_layer(device) && device_mapper::is_suspended(device)) {
        thin_pool.volume.refresh()?;
    }
    let resume = |(_, volume): (_, LogicalVolume)| {
        tracing::warn!(%volume, "resuming a logical volume that an interrupted command left suspended");
        Ok(volume.refresh()?)
    };
    active(thin_pool)?.filter(|(device, _)| device_mapper::is_suspended(device)).map(resume).fold(Ok(()), Result::and)
}

pub fn attach(pool: &OpenPool, volume: Entry, _lock: Lock) -> Result<ThinVolume> {
    pool.thaw_if_left_frozen(&volume.key)?;
    Ok(ThinVolume { devices: Devices::open(&volume)?, volume, _lock })
}

pub struct ThinVolume {
    volume: Entry,
    devices: Devices,
    _lock: Lock,
}

impl Disk for ThinVolume {
    fn device(&self) -> &BlockDevice {
        self.devices.mapping.device()
    }

    fn filesystem(&self) -> Option<FsType> {
        self.volume.record.filesystem
    }

    fn format_options(&self) -> FormatOptions {
        self.volume.format_options()
    }

    fn owner(&self) -> Owner {
        self.volume.record.owner
    }

    fn owner_of_new_root(&self) -> Owner {
        self.volume.owner_of_new_root()
    }

    fn allocation(&self) -> Allocation {
        Allocation::Sparse
    }

    fn capacity(&self) -> Result<Size> {
        Ok(Size(self.device().size()?))
    }

    fn is_blank_from(&self, start: u64) -> Result<bool> {
        self.device().flush()?;
        let end = device_mapper::provisioned(&self.devices.base)?.end.min(self.device().size()?);
        Ok(zeros::cover(self.device(), std::iter::once(start..end))?)
    }

    fn is_due(&self, step: PendingStep) -> Result<bool> {
        self.volume.is_due(step)
    }

    fn set_due(&self, step: PendingStep, due: bool) -> Result<()> {
        self.volume.set_due(step, due)
    }

    fn keep_attached(&self) -> Result<()> {
        Ok(self.devices.mapping.pin()?)
    }
}
