//! LUKS encryption, through cryptsetup. The header's layout is that of the LUKS1 On-Disk Format Specification.

use secrecy::{ExposeSecret, SecretString};

use super::block_device::{self, attribute};
use super::{BlockDevice, Error, Result, Tool, read_at};

const CRYPTSETUP: Tool = Tool { name: "cryptsetup", package: "cryptsetup-bin" };
const WRONG_PASSPHRASE: i32 = 2;

const VERSION: u64 = 6;
const DATA_SECTOR: u64 = 104;
const FIRST_KEY_SLOT: u64 = 208;
const KEY_SLOT_BYTES: u64 = 48;
const KEY_SLOTS: u64 = 8;
const UNUSED_KEY_SLOT: u32 = 0xDEAD;

pub fn check_tools() -> Result<()> {
    CRYPTSETUP.check_installed()
}

pub fn is_on(device: &BlockDevice) -> Result<bool> {
    Ok(&read_at(device.file(), 0)? == b"LUKS\xba\xbe")
}

fn is_version_1(device: &BlockDevice) -> Result<bool> {
    Ok(is_on(device)? && read_at(device.file(), VERSION)? == [0, 1])
}

/// cryptsetup writes the header first, and takes seconds to derive the key that it then adds. A header with no key
/// can never be opened.
pub fn is_finished(device: &BlockDevice) -> Result<bool> {
    if !is_version_1(device)? {
        return is_on(device);
    }
    for slot in 0..KEY_SLOTS {
        if u32::from_be_bytes(read_at(device.file(), FIRST_KEY_SLOT + slot * KEY_SLOT_BYTES)?) != UNUSED_KEY_SLOT {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Where the mapping's first byte lies on the device. Only LUKS1 says so at a fixed place.
pub fn data_offset(device: &BlockDevice, mapping: &BlockDevice) -> Result<u64> {
    if is_version_1(device)? {
        Ok(u64::from(u32::from_be_bytes(read_at(device.file(), DATA_SECTOR)?)) * 512)
    } else {
        Ok(device.size()?.saturating_sub(mapping.size()?))
    }
}

/// Overwrites the device with LUKS1, which can be resized without its passphrase.
pub fn format(device: &BlockDevice, passphrase: &SecretString) -> Result<()> {
    run_with(passphrase, &["luksFormat", "--batch-mode", "--type", "luks1"], device.path())?;
    device.forget_cache()
}

/// `None` for a wrong passphrase.
pub fn open(device: &BlockDevice, name: &str, passphrase: &SecretString) -> Result<Option<BlockDevice>> {
    match run_with(passphrase, &["luksOpen", "--allow-discards", &device.to_string()], name) {
        Err(Error::Tool { status, .. }) if status.code() == Some(WRONG_PASSPHRASE) => return Ok(None),
        other => other?,
    }
    BlockDevice::open(&find(name)?.unwrap_or_else(|| name.to_owned())).map(Some)
}

/// Whether the passphrase opens one of the device's key slots. The device may be open already.
pub fn accepts(device: &BlockDevice, passphrase: &SecretString) -> Result<bool> {
    match run_with(passphrase, &["luksOpen", "--test-passphrase"], device.path()) {
        Err(Error::Tool { status, .. }) if status.code() == Some(WRONG_PASSPHRASE) => Ok(false),
        other => other.map(|()| true),
    }
}

/// Without `--key-file`, cryptsetup reads up to the first newline. Disks that others encrypted depend on that.
fn run_with(passphrase: &SecretString, options: &[&str], subject: impl AsRef<std::ffi::OsStr>) -> Result<()> {
    CRYPTSETUP.run_with(passphrase.expose_secret().as_bytes(), &[0], options, subject)
}

pub fn close(name: &str) -> Result<()> {
    CRYPTSETUP.run(&["luksClose"], name)
}

/// Makes the mapping as large as the device below it is now.
pub fn resize(mapping: &BlockDevice, below: &BlockDevice) -> Result<()> {
    // If that is a mapping too, cryptsetup looks for it by its name alone.
    below.ensure_mapper_file()?;
    name_of(mapping.name()).map_or(Ok(()), |name| CRYPTSETUP.run(&["resize"], name))
}

/// The kernel's name, such as `dm-0`, for the mapping of this name.
pub fn find(name: &str) -> Result<Option<String>> {
    Ok(block_device::names()?.into_iter().find(|device| name_of(device).as_deref() == Some(name)))
}

pub fn name_of(device: &str) -> Option<String> {
    attribute(device, "dm/name").ok()
}

pub fn lies_on(mapping: &str, device: &BlockDevice) -> bool {
    block_device::sysfs(mapping).join("slaves").join(device.name()).exists()
}
