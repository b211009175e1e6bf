//! Keeps discards from punching holes in a loop device's file.
//!
//! From Linux 6.9 the setting outlasts the file, and cannot be taken back. So it is made only on devices with high
//! numbers, which the kernel hands to other programs last, and those are removed once they are free.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use linux_raw_sys::loop_device::{LOOP_CTL_ADD, LOOP_CTL_REMOVE};
use rustix::io::Errno;

use super::block_device::{self, attribute, sysfs};
use super::{BlockDevice, Context, Result, ioctl};

const FIRST_NUMBER: usize = 4096;
/// Adding and removing a device each take milliseconds, which is saved if it is wanted again at once.
const REMOVAL_DELAY: Duration = Duration::from_secs(1);

/// The number of a free device on which discards may be turned off. One that is still being torn down looks free, so
/// those that have been `tried` are passed over.
pub(super) fn free_device(control: &File, tried: &[usize]) -> Result<usize> {
    let numbers = own_numbers()?;
    if let Some(free) = numbers.iter().copied().find(|&number| !tried.contains(&number) && is_free(number)) {
        return Ok(free);
    }
    let number = (FIRST_NUMBER..).find(|number| !numbers.contains(number)).unwrap_or(FIRST_NUMBER);
    // SAFETY: the request takes the number of a device.
    match unsafe { ioctl::with_number(control, LOOP_CTL_ADD, number) } {
        Ok(_) | Err(Errno::EXIST) => Ok(number),
        Err(errno) => Err(errno).doing(|| "add a loop device".into()),
    }
}

fn own_numbers() -> Result<BTreeSet<usize>> {
    let number = |name: &String| name.strip_prefix("loop")?.parse().ok().filter(|&number| number >= FIRST_NUMBER);
    Ok(block_device::names()?.iter().filter_map(number).collect())
}

fn is_free(number: usize) -> bool {
    !sysfs(&format!("loop{number}")).join("loop").exists()
}

pub fn turn_off(device: &BlockDevice) -> Result<()> {
    if are_off(device.name()) {
        return Ok(());
    }
    fs::write(sysfs(device.name()).join("queue/discard_max_bytes"), "0")
        .doing(|| format!("turn off discards on {device}"))
}

pub(super) fn are_off(device: &str) -> bool {
    let is_zero = |name| attribute(device, name).ok().map(|bytes| bytes == "0");
    is_zero("queue/discard_max_bytes") == Some(true) && is_zero("queue/discard_max_hw_bytes") == Some(false)
}

/// The kernel refuses while the device is attached or open.
pub(super) fn remove(number: usize) -> bool {
    // SAFETY: the request takes the number of a device.
    let remove = |control| unsafe { ioctl::with_number(control, LOOP_CTL_REMOVE, number) };
    File::open("/dev/loop-control").is_ok_and(|control| matches!(remove(control), Ok(_) | Err(Errno::NODEV)))
}

pub fn remove_free_devices_soon() {
    static IS_DUE: AtomicBool = AtomicBool::new(false);
    if IS_DUE.swap(true, Relaxed) {
        return;
    }
    std::thread::spawn(|| {
        std::thread::sleep(REMOVAL_DELAY);
        IS_DUE.store(false, Relaxed);
        for number in own_numbers().unwrap_or_default() {
            if is_free(number) && are_off(&format!("loop{number}")) {
                remove(number);
            }
        }
    });
}
