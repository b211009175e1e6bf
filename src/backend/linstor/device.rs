//! Opening a DRBD device. Opening it for writing is what makes this node primary, until the last user lets go.

use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;

use super::{Address, Error};
use crate::host::{self, BlockDevice, block_device, drbd, loop_device};
use crate::volume::{self, Result, VolumeId};

/// A satellite answers before udev has made the device file.
pub const ARRIVAL: Duration = Duration::from_secs(5);

/// The kernel's name for the device at a path that LINSTOR gave. A container's own /dev may lack it.
pub fn name_at(path: &str) -> Option<String> {
    let is_known = |name: &&str| !name.contains('/') && block_device::size_of(name).is_ok();
    block_device::name_behind(Path::new(path))
        .or_else(|| path.strip_prefix("/dev/").filter(is_known).map(str::to_owned))
}

/// Whether this node can tell, without LINSTOR, that the device is the volume's. `path` is what led to it.
pub fn is_known_to_be(address: &Address, name: &str, path: &str) -> bool {
    let Address { resource, number } = address;
    if name.starts_with("drbd") {
        let link = format!("/dev/drbd/by-res/{resource}/{number}");
        return match drbd::volume_of(name) {
            Some((its_resource, its_number)) => resource.is(&its_resource) && its_number == *number,
            None => block_device::name_behind(Path::new(&link)).as_deref() == Some(name),
        };
    }
    // LINSTOR calls a logical volume, a zvol, a LUKS mapping and a loop device's file after the volume.
    let own = format!("{resource}_{number:05}");
    let file = loop_device::backing_file(&block_device::whole_disk(name));
    let label = file.as_deref().map_or(Path::new(path).file_name(), Path::file_stem).and_then(|label| label.to_str());
    label.is_some_and(|label| label.strip_prefix("Linstor-Crypt-").unwrap_or(label).eq_ignore_ascii_case(&own))
}

pub fn open_as_primary(id: &VolumeId, name: &str) -> Result<BlockDevice> {
    let refused = |cause: &str| Err(Error::NotPrimary { id: id.clone(), cause: format!("/dev/{name} {cause}") }.into());
    let open = || {
        // Upstream leaves this mark after a read-only mount, and DRBD 9 does not open a marked device for writing.
        if block_device::is_marked_read_only(name)? {
            BlockDevice::open_read_only(name)?.clear_read_only_mark()?;
        }
        BlockDevice::open(name)
    };
    // On a loop device the mark may be all that forbids writing.
    if name.starts_with("loop") && block_device::is_marked_read_only(name)? {
        return refused("is read-only, unless `blockdev --setrw` lifts that");
    }
    match open() {
        Err(error) if is_refusal(&error) => refused("cannot be opened for writing"),
        other => Ok(other?),
    }
}

/// Any number of nodes can read as secondaries while none is primary.
pub fn open_as_reader(id: &VolumeId, name: &str) -> Result<BlockDevice> {
    let place = "by a writer, or has no data within reach";
    match BlockDevice::open_read_only(name) {
        Err(error) if is_refusal(&error) => Err(volume::Error::InUse { id: id.clone(), place: place.into() }),
        other => Ok(other?),
    }
}

fn is_refusal(error: &host::Error) -> bool {
    matches!(error.errno(), Some(Errno::ROFS | Errno::MEDIUMTYPE | Errno::NODATA | Errno::NOMEDIUM | Errno::AGAIN))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_without_drbd_is_known_by_the_name_that_linstor_gives_it() {
        let is_data = |path| is_known_to_be(&Address::of(&"data".parse().unwrap()).unwrap(), "absent", path);

        for path in ["/dev/vg/data_00000", "/dev/zvol/tank/data_00000", "/dev/mapper/Linstor-Crypt-data_00000"] {
            assert!(is_data(path), "{path}");
        }
        for path in ["/dev/vg/data_00001", "/dev/vg/old-data_00000", "/dev/data_00000/other_00000", "/dev/nvme1n1"] {
            assert!(!is_data(path), "{path}");
        }
    }
}
