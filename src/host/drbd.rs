//! What the kernel says of a DRBD device. Sysfs does not name its resource, but debugfs does, in DRBD 8.4 and 9.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use super::files;

const DEBUGFS: &str = "/sys/kernel/debug";

/// The resource and the volume number of a device such as `drbd1000`. `None` if the kernel does not tell.
pub fn volume_of(device: &str) -> Option<(String, u16)> {
    let minor: u32 = device.strip_prefix("drbd")?.parse().ok()?;
    let link_in = |root: &Path| fs::read_link(root.join(format!("drbd/minors/{minor}"))).ok();
    let target = link_in(Path::new(DEBUGFS)).or_else(|| link_in(&files::path_through(&own_debugfs().ok()?)))?;
    let (resource, number) = target.to_str()?.strip_prefix("../resources/")?.split_once("/volumes/")?;
    Some((resource.to_owned(), number.parse().ok()?))
}

/// A container has no debugfs mounted. This mount is detached, and ends with its descriptor.
fn own_debugfs() -> rustix::io::Result<OwnedFd> {
    let context = fsopen("debugfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)
}
