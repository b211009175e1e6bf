//! LUKS encryption, through cryptsetup. The headers' layouts are those of the LUKS1 and LUKS2 On-Disk Format
//! Specifications.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;

use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::block_device::{self, attribute};
use super::{BlockDevice, Error, Result, Tool, device_mapper, files, read_at};

const CRYPTSETUP: Tool = Tool { name: "cryptsetup", package: "cryptsetup-bin" };
const WRONG_PASSPHRASE: i32 = 2;

const VERSION: u64 = 6;
const DATA_SECTOR: u64 = 104;
const FIRST_KEY_SLOT: u64 = 208;
const KEY_SLOT_BYTES: u64 = 48;
const KEY_SLOTS: u64 = 8;
const UNUSED_KEY_SLOT: u32 = 0xDEAD;
const JSON_START: u64 = 4096;
const JSON_BYTES: usize = 12 << 10;

/// What a header of [`Version::Two`] takes of its volume. It has room for seven keys.
pub const HEADER_BYTES: u64 = 2 << 20;

/// The second choice of RFC 9106, with the fewest passes that cryptsetup allows. Its own default takes up to 1 GiB.
const KEY_DERIVATION: [&str; 4] =
    ["--pbkdf=argon2id", "--pbkdf-memory=65536", "--pbkdf-parallel=1", "--pbkdf-force-iterations=4"];
/// The caller has the volume's lock, and a container has no folder for cryptsetup's.
const NO_LOCKS: &str = "--disable-locks";

/// Starts the name of a pool's mapping. The kernel's name for the device beneath follows.
const PREFIX: &str = "stowage-luks:";

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    One,
    Two,
}

#[derive(Deserialize)]
struct Metadata {
    keyslots: BTreeMap<String, IgnoredAny>,
    segments: BTreeMap<String, Segment>,
}

#[derive(Deserialize)]
struct Segment {
    offset: String,
}

pub fn check_tools() -> Result<()> {
    CRYPTSETUP.check_installed()
}

pub fn is_on(content: &File) -> Result<bool> {
    Ok(&read_at(content, 0)? == b"LUKS\xba\xbe")
}

fn is_version_1(device: &BlockDevice) -> Result<bool> {
    Ok(is_on(device.file())? && read_at(device.file(), VERSION)? == [0, 1])
}

/// `None` if it is damaged or unusually long. Cryptsetup may still be able to read it.
fn metadata(device: &BlockDevice) -> Result<Option<Metadata>> {
    let area = read_at::<JSON_BYTES>(device.file(), JSON_START)?;
    Ok(area.split(|&byte| byte == 0).next().and_then(|json| serde_json::from_slice(json).ok()))
}

/// cryptsetup writes the header first, and takes seconds to derive the key that it then adds. A header with no key
/// can never be opened.
pub fn is_finished(device: &BlockDevice) -> Result<bool> {
    if !is_version_1(device)? {
        return Ok(is_on(device.file())? && metadata(device)?.is_none_or(|found| !found.keyslots.is_empty()));
    }
    for slot in 0..KEY_SLOTS {
        if u32::from_be_bytes(read_at(device.file(), FIRST_KEY_SLOT + slot * KEY_SLOT_BYTES)?) != UNUSED_KEY_SLOT {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Where the mapping's first byte lies on the device.
pub fn data_offset(device: &BlockDevice, mapping: &BlockDevice) -> Result<u64> {
    if is_version_1(device)? {
        return Ok(u64::from(u32::from_be_bytes(read_at(device.file(), DATA_SECTOR)?)) * 512);
    }
    let stated = metadata(device)?.and_then(|found| found.segments.get("0")?.offset.parse().ok());
    stated.map_or_else(|| Ok(device.size()?.saturating_sub(mapping.size()?)), Ok)
}

/// Overwrites the device's start.
pub fn format(device: &BlockDevice, version: Version, passphrase: &SecretString) -> Result<()> {
    let offset = format!("--offset={}", HEADER_BYTES / 512);
    // A larger sector than the device's own could be torn by a power cut.
    let sector = format!("--sector-size={}", block_device::sector_bytes(device.name()).unwrap_or(512));
    let options = match version {
        Version::One => vec!["luks1"],
        Version::Two => [&["luks2", NO_LOCKS, &offset, &sector], &KEY_DERIVATION[..]].concat(),
    };
    run_with(passphrase, &[&["luksFormat", "--batch-mode", "--type"], &options[..]].concat(), device.path())?;
    device.forget_cache()
}

/// `None` for a wrong passphrase. The key stays out of the kernel's keyring, so that a resize needs no passphrase.
pub fn open(device: &BlockDevice, name: &str, passphrase: &SecretString) -> Result<Option<BlockDevice>> {
    let options = ["luksOpen", "--allow-discards", "--disable-keyring", NO_LOCKS, &device.to_string()];
    if !is_accepted(run_with(passphrase, &options, name))? {
        return Ok(None);
    }
    BlockDevice::open(&device_mapper::find(name)?.unwrap_or_else(|| name.to_owned())).map(Some)
}

/// Whether the passphrase opens one of the device's key slots. The device may be open already.
pub fn accepts(device: &BlockDevice, passphrase: &SecretString) -> Result<bool> {
    is_accepted(run_with(passphrase, &["luksOpen", "--test-passphrase", NO_LOCKS], device.path()))
}

/// False if `old` is wrong. The new key is written to a free slot first, so after a kill one of the two still opens it.
pub fn change_key(device: &BlockDevice, old: &SecretString, new: &SecretString) -> Result<bool> {
    let both = format!("{}\n{}", old.expose_secret(), new.expose_secret()).into();
    let options = [&["luksChangeKey", "--batch-mode", NO_LOCKS], &KEY_DERIVATION[..]].concat();
    let is_changed = is_accepted(run_with(&both, &options, device.path()))?;
    device.forget_cache().map(|()| is_changed)
}

fn is_accepted(outcome: Result<()>) -> Result<bool> {
    match outcome {
        Err(Error::Tool { status, .. }) if status.code() == Some(WRONG_PASSPHRASE) => Ok(false),
        other => other.map(|()| true),
    }
}

/// Without `--key-file`, cryptsetup reads up to the first newline. Disks that others encrypted depend on that.
fn run_with(passphrase: &SecretString, options: &[&str], subject: impl AsRef<OsStr>) -> Result<()> {
    CRYPTSETUP.run_with(passphrase.expose_secret().as_bytes(), &[0], options, subject)
}

pub fn close(name: &str) -> Result<()> {
    CRYPTSETUP.run(&["luksClose"], name)
}

/// Makes the mapping as large as the device below it is now.
pub fn resize(mapping: &BlockDevice, below: &BlockDevice) -> Result<()> {
    // If that is a mapping too, cryptsetup looks for it by its name alone.
    below.ensure_mapper_file()?;
    device_mapper::name_of(mapping.name()).map_or(Ok(()), |name| CRYPTSETUP.run(&["resize", NO_LOCKS], name))
}

pub fn lies_on(mapping: &str, device: &BlockDevice) -> bool {
    block_device::sysfs(mapping).join("slaves").join(device.name()).exists()
}

/// What a pool names the decrypted view of this device.
pub fn name_over(device: &str) -> String {
    format!("{PREFIX}{device}")
}

/// The device beneath a device, if that is a pool's decrypted view.
pub fn under(device: &str) -> Option<String> {
    let name = device.starts_with("dm-").then(|| attribute(device, "dm/name").ok())??;
    name.strip_prefix(PREFIX).map(str::to_owned)
}

/// The kernel's name for a pool's decrypted view of a device.
pub fn over(device: &str) -> Option<String> {
    let holders = files::names_if_any(&block_device::sysfs(device).join("holders")).ok()?;
    holders.into_iter().find(|holder| under(holder).is_some())
}

pub fn open_over(device: &BlockDevice) -> Result<Option<BlockDevice>> {
    device_mapper::open_found(|| Ok(over(device.name())))
}

/// Has a pool's decrypted view of the device, if there is one, removed once nothing has it open.
pub fn release_over(device: &str) -> Result<()> {
    over(device).map_or(Ok(()), |_| device_mapper::remove_when_closed(&name_over(device)))
}
