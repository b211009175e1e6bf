//! Finds a volume's disk among the server's. The disk's serial number is the volume's id.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Error;
use crate::host::block_device::{self, Serial};
use crate::host::{self, BlockDevice, device_mapper, loop_device};
use crate::volume::Result;

/// The key of the link's path in the publish context.
pub const DEVICE_PATH: &str = "devicePath";
const LINKS: &str = "/dev/disk/by-id";
const VENDOR: &str = "HC";
const NAME_PREFIX: &str = "scsi-0HC_Volume_";
/// The disk appears a moment after the API reports it attached.
const HOTPLUG_TIME: Duration = Duration::from_secs(10);

/// The name of udev's link, and of the LUKS mapping.
pub fn name(id: u64) -> String {
    format!("{NAME_PREFIX}{id}")
}

pub fn usual_link(id: u64) -> PathBuf {
    Path::new(LINKS).join(name(id))
}

/// Waits for the disk, which may still be on its way.
pub fn open(id: u64, link: &Path) -> Result<BlockDevice> {
    let mut opened = Ok(None);
    host::wait_until(HOTPLUG_TIME, || {
        opened = try_open(id, link);
        Ok(matches!(opened, Ok(Some(_))))
    })?;
    opened?.ok_or_else(|| Error::NoDisk { id, problem: why_missing(id, link) }.into())
}

fn try_open(id: u64, link: &Path) -> host::Result<Option<BlockDevice>> {
    let Some(name) = find(id, link)? else { return Ok(None) };
    let disk = BlockDevice::open(&name)?;
    // Until it was open, the name could pass to another disk.
    let is_ready = find(id, link)? == Some(name) && disk.size()? > 0;
    Ok(is_ready.then_some(disk))
}

/// udev has been seen to leave a link on another volume's disk, so only the serial number is trusted. A virtual device
/// has no serial number and cannot be another volume's Hetzner disk, so for it the link is trusted.
pub fn find(id: u64, link: &Path) -> host::Result<Option<String>> {
    let serial = Serial::Known(id.to_string());
    // A server's root disk has a number for a serial too, from another series.
    let linked = block_device::name_behind(link);
    let is_volume =
        |name: &String| block_device::vendor(name).as_deref() == Some(VENDOR) || linked.as_ref() == Some(name);
    let by_serial =
        block_device::names()?.into_iter().find(|name| block_device::serial(name) == serial && is_volume(name));
    let is_virtual =
        |name: &String| block_device::serial(name) == Serial::Virtual && device_mapper::name_of(name).is_none();
    Ok(by_serial.or(linked.filter(is_virtual)))
}

fn why_missing(id: u64, link: &Path) -> String {
    match (find(id, link), block_device::name_behind(link)) {
        (Ok(Some(name)), _) => format!("is {name}, which has no size yet"),
        (_, Some(name)) => {
            format!("is not {link:?}, which leads to {name}, whose serial number is {}", block_device::serial(&name))
        }
        (_, None) => format!("has not appeared at {link:?}"),
    }
}

/// Whether a disk, or a LUKS mapping, is this volume's. `None` when that cannot be told, as for a disk that was
/// detached while mounted.
pub fn belongs_to(device: &str, id: u64) -> Option<bool> {
    if let Some(mapping) = device_mapper::name_of(device) {
        return Some(mapping == name(id));
    }
    match block_device::serial(device) {
        Serial::Known(serial) => Some(serial == id.to_string()),
        Serial::Virtual => link_to(device).map(|link| link == name(id)),
        Serial::Unknown => None,
    }
}

/// The name of a volume's link that leads to the device.
fn link_to(device: &str) -> Option<String> {
    let leads_here = |link: &String| block_device::name_behind(&Path::new(LINKS).join(link)).as_deref() == Some(device);
    let links = host::files::names_in(Path::new(LINKS)).ok()?;
    links.into_iter().filter(|link| link.starts_with(NAME_PREFIX)).find(leads_here)
}

/// The name of the detached disk that a loop device still holds, if it holds one.
pub fn detached_disk_under(device: &str) -> Option<String> {
    let name = loop_device::backing_file(device)?.file_name()?.to_str()?.to_owned();
    is_detached(&name).then_some(name)
}

/// For the name of a device that something still holds.
pub fn is_detached(device: &str) -> bool {
    device.starts_with("sd") && block_device::size_of(device).is_err()
}
