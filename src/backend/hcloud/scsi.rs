//! Finds a volume's disk among the server's. The disk's serial number is the volume's id.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Error;
use crate::host::block_device::{self, Serial};
use crate::host::{self, BlockDevice};
use crate::volume::Result;

/// The key of the link's path in the publish context.
pub const DEVICE_PATH: &str = "devicePath";
const LINKS: &str = "/dev/disk/by-id";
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

/// udev has been seen to leave a link on another volume's disk, so only the serial number is believed. A virtual
/// device has none and is no Hetzner disk that a link could have strayed to; it is taken on the link's word.
pub fn open(id: u64, link: &Path) -> Result<BlockDevice> {
    let (mut found, mut problem) = (None, String::new());
    host::wait_until(HOTPLUG_TIME, || {
        let linked = block_device::name_behind(link);
        let is_virtual = |name: &String| block_device::serial(name) == Serial::Virtual;
        let by_serial = block_device::names()?.into_iter().find(|name| has_serial(name, id));
        problem = match &linked {
            Some(name) => {
                format!("is not {link:?}, which leads to {name}, whose serial number is {}", block_device::serial(name))
            }
            None => format!("has not appeared at {link:?}"),
        };
        // Checked again once open: until then the name could pass to another disk.
        let opened = by_serial.or(linked.filter(is_virtual)).map(|name| BlockDevice::open(&name));
        found = opened.filter(|opened| {
            opened.as_ref().map_or(true, |disk| has_serial(disk.name(), id) || is_virtual(&disk.name().into()))
        });
        Ok(found
            .as_ref()
            .is_some_and(|opened| opened.as_ref().is_ok_and(|disk| disk.size().is_ok_and(|size| size > 0))))
    })?;
    match found.transpose()? {
        Some(disk) if disk.size()? > 0 => Ok(disk),
        Some(disk) => Err(Error::NoDisk { id, problem: format!("is {disk}, which has no size yet") }.into()),
        None => Err(Error::NoDisk { id, problem }.into()),
    }
}

fn has_serial(device: &str, id: u64) -> bool {
    block_device::serial(device) == Serial::Known(id.to_string())
}

/// Whether a disk, or a LUKS mapping, is this volume's. `None` when that cannot be told, as for a disk that was
/// detached while mounted.
pub fn belongs_to(device: &str, id: u64) -> Option<bool> {
    if let Some(mapping) = host::luks::name_of(device) {
        return Some(mapping == name(id));
    }
    match block_device::serial(device) {
        Serial::Known(serial) => Some(serial == id.to_string()),
        Serial::Unknown => None,
        Serial::Virtual => {
            let links = host::files::names_in(Path::new(LINKS)).unwrap_or_default();
            let leads_here =
                |link: &String| block_device::name_behind(&Path::new(LINKS).join(link)).as_deref() == Some(device);
            links.into_iter().filter(|link| link.starts_with(NAME_PREFIX)).find(leads_here).map(|link| link == name(id))
        }
    }
}
