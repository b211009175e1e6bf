//! What tells this machine from others.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use std::fs;

use super::Namespace;

/// The id in the firmware, which a clone of a virtual machine does not inherit. Containers see it too.
pub fn hardware_id() -> Option<String> {
    read("/sys/class/dmi/id/product_uuid").or_else(|| read("/sys/firmware/devicetree/base/serial-number"))
}

/// The id of the installed system. Most containers have none.
pub fn system_id() -> Option<String> {
    read("/etc/machine-id")
}

/// Both systemd and sysvinit begin a shutdown by closing the machine to logins, with these words.
pub fn is_going_down(namespace: &Namespace) -> bool {
    let notice = namespace.enter(|| super::Result::Ok(read("/run/nologin")));
    notice.is_ok_and(|notice| notice.is_some_and(|text| text.contains("going down")))
}

/// Changes with every boot.
pub fn boot_id() -> Option<String> {
    read("/proc/sys/kernel/random/boot_id")
}

/// The same for all processes that see the same mounts, and for no other on any machine.
pub fn mount_view() -> String {
    format!("{:?} {:?}", boot_id(), fs::read_link("/proc/self/ns/mnt").ok())
}

fn read(path: &str) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|id| !id.is_empty())
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// The first two numbers of the kernel's release.
pub(super) fn kernel_version() -> (u32, u32) {
    let release = kernel_release();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// Keeps this thread, and those that it starts, to so many of the cores that it may use.
pub fn keep_to_cores(count: usize) {
    let Ok(mut cores) = sched_getaffinity(None) else { return };
    let mut allowed: Vec<_> = (0..CpuSet::MAX_CPU).filter(|core| cores.is_set(*core)).collect();
    fastrand::shuffle(&mut allowed);
    allowed.into_iter().skip(count).for_each(|core| cores.unset(core));
    let _ = sched_setaffinity(None, &cores);
}

/// Has the kernel end this process before any other, when memory runs out.
pub fn yield_memory_first() {
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
}
