//! DRBD on this machine: whose a device is, the state of each resource, and a forced demotion.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use serde::Deserialize;

use super::tool::Tool;
use super::{Context, Result, files};

const DEBUGFS: &str = "/sys/kernel/debug";
const MODULE_VERSION: &str = "/sys/module/drbd/version";
const DRBDSETUP: Tool = Tool { name: "drbdsetup", package: "drbd-utils" };

#[derive(Clone, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Resource {
    pub name: String,
    role: String,
    suspended_quorum: bool,
    suspended_no_data: bool,
    /// Set by a forced demotion, until the last user closes the device.
    pub force_io_failures: bool,
    devices: Vec<Device>,
}

#[derive(Clone, Deserialize)]
struct Device {
    minor: u32,
}

impl Resource {
    /// Whether its I/O waits for other nodes. The suspension that LINSTOR asks for around a snapshot does not count.
    pub fn is_stalled(&self) -> bool {
        self.role == "Primary" && (self.suspended_quorum || self.suspended_no_data)
    }

    /// The kernel's names for its volumes.
    pub fn disks(&self) -> impl Iterator<Item = String> {
        self.devices.iter().map(|device| format!("drbd{}", device.minor))
    }
}

/// Empty unless DRBD 9 is loaded. Without that check `drbdsetup` would load a module, perhaps the kernel's own 8.4.
pub fn resources() -> Result<Vec<Resource>> {
    if !fs::read_to_string(MODULE_VERSION).is_ok_and(|version| !version.starts_with("8.")) {
        return Ok(Vec::new());
    }
    // Any warnings follow the JSON.
    let output = DRBDSETUP.ask(&["status", "--json"], "all")?;
    Vec::deserialize(&mut serde_json::Deserializer::from_str(&output)).doing(|| "read drbdsetup's status".into())
}

/// Fails the I/O that waits, and all further I/O until the device is closed.
pub fn force_secondary(resource: &str) -> Result<()> {
    DRBDSETUP.run(&["secondary", "--force"], resource)
}

/// The resource and the volume number of a device such as `drbd1000`. Sysfs does not tell, but debugfs does, in
/// DRBD 8.4 and 9.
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
