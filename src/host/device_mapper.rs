//! A mapping over a loop device or a disk, through which a device in use can be read as it was at one instant.
//!
//! The mapping is the origin of a [`Snapshot`] while one exists, and otherwise linear. That of a reserved image is always an
//! origin, since that target passes on no request that would punch a hole. Mapping and snapshot are named for the
//! device beneath, and the kernel removes them with their last user. The requests are those of `linux/dm-ioctl.h`.

use std::fs::File;
use std::path::Path;

use rustix::io::Errno;
use rustix::ioctl::opcode;

use super::block_device::{self, attribute, sysfs};
use super::filesystem::Allocation;
use super::{BlockDevice, Context, Guardian, Result, files, ioctl, wait_briefly};

const CONTROL: &str = "/dev/mapper/control";
const PREFIX: &str = "stowage-";
/// For any other device than a loop device. No logical volume can have such a name.
const DISK_PREFIX: &str = "stowage:";
/// Starts the UUID of a mapping that is always an origin.
const RESERVED: &str = "STOWAGE-RESERVED-";
const SNAPSHOT_SUFFIX: &str = "-snapshot";
/// The first write to a chunk during a snapshot copies this many sectors.
const CHUNK_SECTORS: u32 = 128;

const SUSPENDED: u32 = 1 << 1;
/// The caller freezes the filesystem itself, since the kernel would not find a btrfs.
const SKIP_FREEZE: u32 = 1 << 10;
const DEFERRED: u32 = 1 << 17;

/// These travel in the upper half of the event number, and steer udev's rules as libdevmapper would.
const UDEV_USUAL: u32 = 0x40 << 16;
/// A snapshot has its origin's UUIDs, so nothing may scan it.
const UDEV_HIDDEN: u32 = UDEV_USUAL | 0xE << 16;

#[derive(Clone, Copy)]
enum Command {
    Create = 3,
    Remove = 4,
    SuspendOrResume = 6,
    Load = 9,
    TableStatus = 12,
    Message = 14,
}

#[repr(C)]
struct Header {
    version: [u32; 3],
    data_size: u32,
    data_start: u32,
    target_count: u32,
    open_count: i32,
    flags: u32,
    event_number: u32,
    _padding: u32,
    device: u64,
    name: [u8; 128],
    uuid: [u8; 136],
}

#[repr(C)]
struct Request {
    header: Header,
    data: [u8; 512],
}

/// Where the type and the parameters start in a `dm_target_spec`.
const TARGET_TYPE: usize = 24;
const TARGET_PARAMETERS: usize = 40;

impl Command {
    fn code(self) -> u32 {
        opcode::read_write::<Header>(0xFD, self as u8)
    }
}

impl Request {
    fn new(name: &str, flags: u32) -> Self {
        // SAFETY: the struct holds only integers, so all zeros is a value of it.
        let mut request: Self = unsafe { std::mem::zeroed() };
        let header = &mut request.header;
        (header.version, header.flags) = ([4, 0, 0], flags);
        (header.data_size, header.data_start) = (size_of::<Self>() as u32, size_of::<Header>() as u32);
        header.name.iter_mut().take(127).zip(name.bytes()).for_each(|(slot, byte)| *slot = byte);
        request
    }

    fn resume(name: &str, udev: u32) -> Self {
        let mut request = Self::new(name, SKIP_FREEZE);
        request.header.event_number = udev;
        request
    }

    fn with(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.data[offset..].iter_mut().zip(bytes).for_each(|(slot, byte)| *slot = *byte);
        self
    }

    fn send(mut self, command: Command) -> Result<Self> {
        let name = String::from_utf8_lossy(&self.header.name).trim_end_matches('\0').to_owned();
        // SAFETY: the kernel reads and writes at most `data_size` bytes.
        unsafe { ioctl::with(control()?, command.code(), &mut self) }.doing(|| format!("set up the mapping {name}"))?;
        Ok(self)
    }
}

fn control() -> Result<File> {
    let open = || {
        block_device::make_node_if_missing(Path::new(CONTROL), Path::new("/sys/class/misc/device-mapper"))?;
        File::open(CONTROL)
    };
    open().doing(|| format!("open {CONTROL}"))
}

/// Gives the device a table of one target, which takes effect at the next resume.
fn load(name: &str, bytes: u64, target: &str, parameters: &str) -> Result<()> {
    let mut request = Request::new(name, 0).with(8, &(bytes / 512).to_ne_bytes());
    request.header.target_count = 1;
    request
        .with(TARGET_TYPE, target.as_bytes())
        .with(TARGET_PARAMETERS, parameters.as_bytes())
        .send(Command::Load)
        .map(drop)
}

fn load_over(base: &BlockDevice, bytes: u64, is_origin: bool) -> Result<()> {
    let (name, number) = (mapping_name(base.name()), base.number()?);
    match is_origin {
        true => load(&name, bytes, "snapshot-origin", &number),
        false => load(&name, bytes, "linear", &format!("{number} 0")),
    }
}

/// Makes a device with no table, in place of one that a kill left.
fn create(name: &str, uuid: &str) -> Result<()> {
    remove(name, 0)?;
    let mut request = Request::new(name, 0);
    request.header.uuid.iter_mut().take(128).zip(uuid.bytes()).for_each(|(slot, byte)| *slot = byte);
    request.send(Command::Create).map(drop)
}

/// Resumes a new device, and opens it until its removal.
fn activate(name: &str, udev: u32) -> Result<BlockDevice> {
    let number = Request::resume(name, udev).send(Command::SuspendOrResume)?.header.device;
    let device = BlockDevice::open(&format!("dm-{}", rustix::fs::minor(number)))?;
    remove(name, DEFERRED).map(|()| device)
}

fn remove(name: &str, flags: u32) -> Result<()> {
    match Request::new(name, flags).send(Command::Remove) {
        Err(error) if error.errno() == Some(Errno::NXIO) => Ok(()),
        other => other.map(drop),
    }
}

pub fn name_of(device: &str) -> Option<String> {
    attribute(device, "dm/name").ok()
}

/// The kernel's name, such as `dm-0`, for the device of this name.
pub fn find(name: &str) -> Result<Option<String>> {
    let is_it = |device: &String| device.starts_with("dm-") && name_of(device).as_deref() == Some(name);
    Ok(block_device::names()?.into_iter().find(is_it))
}

pub fn open(name: &str) -> Result<Option<BlockDevice>> {
    open_found(|| find(name))
}

/// A device that is being removed cannot be opened, and is still found for a moment. Its number may then be another's.
pub(super) fn open_found(find: impl Fn() -> Result<Option<String>>) -> Result<Option<BlockDevice>> {
    let mut opened = None;
    let is_settled = wait_briefly(|| {
        let Some(device) = find()? else { return Ok(true) };
        let tried = BlockDevice::open(&device).ok();
        opened = if find()? == Some(device) { tried } else { None };
        Ok(opened.is_some())
    })?;
    if is_settled { Ok(opened) } else { Err(Errno::BUSY).doing(|| "open a device of device-mapper".into()) }
}

pub fn remove_when_closed(name: &str) -> Result<()> {
    remove(name, DEFERRED)
}

/// Undoes [`remove_when_closed`].
pub fn pin(name: &str) -> Result<()> {
    Request::new(name, 0).with(8, b"@cancel_deferred_remove").send(Command::Message).map(drop)
}

pub fn is_suspended(device: &str) -> bool {
    attribute(device, "dm/suspended").is_ok_and(|mark| mark == "1")
}

/// What a thin volume has been given by its pool.
pub struct Provisioned {
    pub bytes: u64,
    /// It reads as zeros from here on.
    pub end: u64,
}

pub fn provisioned(thin: &BlockDevice) -> Result<Provisioned> {
    let status = Request::new(&name_of(thin.name()).unwrap_or_default(), 0).send(Command::TableStatus)?;
    let text = String::from_utf8_lossy(&status.data[TARGET_PARAMETERS..]);
    let parse = |(count, last): (&str, &str)| {
        let end = if last == "-" { 0 } else { last.parse::<u64>().ok()? + 1 };
        Some(Provisioned { bytes: count.parse::<u64>().ok()? * 512, end: end * 512 })
    };
    let found = text.split('\0').next().and_then(|line| line.split_once(' ')).and_then(parse);
    found.ok_or(Errno::IO).doing(|| format!("ask the thin pool about {thin}"))
}

fn is_loop(device: &str) -> bool {
    device.strip_prefix("loop").is_some_and(|number| number.parse::<u32>().is_ok())
}

fn mapping_name(base: &str) -> String {
    format!("{}{base}", if is_loop(base) { PREFIX } else { DISK_PREFIX })
}

/// The device beneath a device, if that is one of these mappings.
pub fn under(device: &str) -> Option<String> {
    let name = device.starts_with("dm-").then(|| attribute(device, "dm/name").ok())??;
    let disk = || name.strip_prefix(DISK_PREFIX).filter(|base| !base.ends_with(SNAPSHOT_SUFFIX));
    name.strip_prefix(PREFIX).filter(|base| is_loop(base)).or_else(disk).map(str::to_owned)
}

/// The kernel's name for the mapping over a device.
pub fn over(base: &str) -> Option<String> {
    let holders = files::names_if_any(&sysfs(base).join("holders")).ok()?;
    holders.into_iter().find(|holder| under(holder).as_deref() == Some(base))
}

/// A mapping goes a moment after its last mount, and holds the device beneath until then.
pub fn wait_until_unmapped(base: &str) -> Result<bool> {
    wait_briefly(|| Ok(over(base).is_none()))
}

/// Has the loop device's mapping and its snapshot removed once nothing has them open.
pub fn release(loop_name: &str) -> Result<()> {
    if files::names_if_any(&sysfs(loop_name).join("holders"))?.is_empty() || control().is_err() {
        return Ok(());
    }
    remove_once_closed(loop_name)
}

/// The same for any device that has a mapping, even a disk that has been unplugged.
pub fn remove_once_closed(base: &str) -> Result<()> {
    let name = mapping_name(base);
    remove(&format!("{name}{SNAPSHOT_SUFFIX}"), DEFERRED).and_then(|()| remove(&name, DEFERRED))
}

pub struct Mapping {
    name: String,
    device: BlockDevice,
}

impl Mapping {
    /// Nothing may be using `base`. Fails on a kernel with no device-mapper.
    pub fn create(base: &BlockDevice, allocation: Allocation) -> Result<Self> {
        if super::machine::kernel_version() < (5, 13) {
            // An origin with no snapshot can crash those kernels.
            return Err(Errno::NOTSUP).doing(|| "use device-mapper before Linux 5.13".into());
        }
        let name = mapping_name(base.name());
        let set_up = |is_reserved: bool| {
            create(&name, &if is_reserved { format!("{RESERVED}{}", base.name()) } else { String::new() })?;
            let device = load_over(base, base.size()?, is_reserved).and_then(|()| activate(&name, UDEV_USUAL));
            device.inspect_err(|_| drop(remove(&name, DEFERRED)))
        };
        Ok(Self { device: set_up(allocation == Allocation::Full)?, name })
    }

    pub fn find(base: &BlockDevice) -> Result<Option<Self>> {
        Ok(open_found(|| Ok(over(base.name())))?.map(|device| Self { name: mapping_name(base.name()), device }))
    }

    pub fn device(&self) -> &BlockDevice {
        &self.device
    }

    pub fn into_device(self) -> BlockDevice {
        self.device
    }

    /// Keeps the mapping until [`release`], though nothing has it open.
    pub fn pin(&self) -> Result<()> {
        pin(&self.name)
    }

    pub fn is_pinned(&self) -> Result<bool> {
        Ok(Request::new(&self.name, 0).send(Command::TableStatus)?.header.flags & DEFERRED == 0)
    }

    /// Undoes what a kill left, and takes up the size of `base`. A snapshot that is being read stays. The caller holds
    /// the volume's lock, so nothing is about to take one.
    pub fn reset(&self, base: &BlockDevice) -> Result<()> {
        let status = Request::new(&self.name, 0).send(Command::TableStatus)?;
        let is_linear = status.data[TARGET_TYPE..].starts_with(b"linear\0");
        let is_right = is_linear != self.must_be_origin()? && self.device.size()? == base.size()?;
        if is_right && status.header.flags & SUSPENDED == 0 { Ok(()) } else { self.reload(base) }
    }

    /// An origin splits requests at its snapshot's chunks until it is next resumed. It may outgrow the snapshot, which
    /// ignores writes beyond its own end.
    pub fn reload(&self, base: &BlockDevice) -> Result<()> {
        load_over(base, base.size()?, self.must_be_origin()?)?;
        Request::resume(&self.name, UDEV_USUAL).send(Command::SuspendOrResume).map(drop)
    }

    /// Removes a snapshot that nothing reads.
    pub fn must_be_origin(&self) -> Result<bool> {
        match remove(&self.snapshot_name(), 0) {
            Err(error) if error.errno() == Some(Errno::BUSY) => Ok(true),
            other => {
                other.map(|()| attribute(self.device.name(), "dm/uuid").is_ok_and(|uuid| uuid.starts_with(RESERVED)))
            }
        }
    }

    /// Does all that it can of a snapshot while writers still run. `store` takes the old contents of what they overwrite.
    pub fn prepare_snapshot<'a>(&'a self, base: &BlockDevice, store: &BlockDevice) -> Result<Snapshot<'a>> {
        let (name, bytes, origin) = (self.snapshot_name(), self.device.size()?, base.number()?);
        create(&name, "")?;
        let snapshot = Snapshot { origin: self, device: None };
        load(&name, bytes, "snapshot", &format!("{origin} {} N {CHUNK_SECTORS}", store.number()?))?;
        load_over(base, bytes, true)?;
        Ok(snapshot)
    }

    fn snapshot_name(&self) -> String {
        format!("{}{SNAPSHOT_SUFFIX}", self.name)
    }
}

/// If its store fills up, reading it fails and the origin's writers notice nothing.
pub struct Snapshot<'a> {
    origin: &'a Mapping,
    device: Option<BlockDevice>,
}

impl Snapshot<'_> {
    /// Chooses the instant. Writers wait only for this call.
    pub fn take(&mut self) -> Result<()> {
        let name = &self.origin.name;
        let mut resume = Request::resume(name, UDEV_USUAL);
        // SAFETY: the request is the one that is sent below.
        let guardian =
            unsafe { Guardian::start(&control()?, Command::SuspendOrResume.code(), (&raw mut resume).cast()) }?;
        Request::new(name, SUSPENDED | SKIP_FREEZE).send(Command::SuspendOrResume)?;
        let device = activate(&self.origin.snapshot_name(), UDEV_HIDDEN);
        if let Err(error) = resume.send(Command::SuspendOrResume) {
            guardian.act_now();
            return Err(error);
        }
        self.device = Some(device?);
        Ok(())
    }

    /// The instant that was taken. What is written to it goes to the store, and never reaches the origin.
    pub fn device(&self) -> Result<&BlockDevice> {
        self.device.as_ref().ok_or(Errno::NXIO).doing(|| "read a snapshot that was not taken".into())
    }

    pub fn has_overflowed(&self) -> Result<bool> {
        let status = Request::new(&self.origin.snapshot_name(), 0).send(Command::TableStatus)?;
        Ok(!status.data[TARGET_PARAMETERS].is_ascii_digit())
    }
}

impl Drop for Snapshot<'_> {
    fn drop(&mut self) {
        self.device = None;
        let name = self.origin.snapshot_name();
        // The removal may be under way already, and udev may have the device open for a moment.
        let _ = wait_briefly(|| Ok(remove(&name, 0).is_ok()));
    }
}
