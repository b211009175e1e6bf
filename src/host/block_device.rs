//! An open block device.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use linux_raw_sys::ioctl::{BLKFLSBUF, BLKROSET};
use rustix::fs::{CWD, FileType, Mode};
use rustix::io::Errno;

use super::{Context, Result, ioctl};

pub struct BlockDevice {
    name: String,
    file: File,
    is_writable: bool,
}

impl BlockDevice {
    /// Opens a device by the kernel's name for it, such as `loop3`.
    pub fn open(name: &str) -> Result<Self> {
        Self::open_for(name, true)
    }

    pub fn open_read_only(name: &str) -> Result<Self> {
        Self::open_for(name, false)
    }

    fn open_for(name: &str, is_writable: bool) -> Result<Self> {
        let path = Path::new("/dev").join(name);
        let open = || {
            let number = device_number(&sysfs(name))?;
            make_node_if_missing(&path, &sysfs(name))?;
            let file = File::options().read(true).write(is_writable).open(&path)?;
            if file.metadata()?.rdev() == number { Ok(file) } else { Err(io::Error::other("it is another device")) }
        };
        open().map(|file| Self { name: name.to_owned(), file, is_writable }).doing(|| format!("open {path:?}"))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// A device-mapper device gets its `/dev/mapper` path, which other drivers look for in the mount table.
    pub fn path(&self) -> PathBuf {
        let mapped = attribute(&self.name, "dm/name").ok().map(|name| Path::new("/dev/mapper").join(name));
        let leads_here = |path: &PathBuf| name_behind(path).as_ref() == Some(&self.name);
        mapped.filter(leads_here).unwrap_or_else(|| Path::new("/dev").join(&self.name))
    }

    /// Gives a device-mapper device its file in `/dev/mapper` where no udev does, in place of one that has gone stale.
    pub(super) fn ensure_mapper_file(&self) -> Result<()> {
        let Ok(path) = attribute(&self.name, "dm/name").map(|name| Path::new("/dev/mapper").join(name)) else {
            return Ok(());
        };
        if self.path() != path {
            super::files::absent_as_none(fs::remove_file(&path)).doing(|| format!("remove {path:?}"))?;
        }
        make_node_if_missing(&path, &sysfs(&self.name)).doing(|| format!("create {path:?}"))
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    pub fn clear_read_only_mark(&self) -> Result<()> {
        // SAFETY: BLKROSET reads one int.
        unsafe { ioctl::with(&self.file, BLKROSET, &mut 0i32) }.doing(|| format!("make {self} writable"))
    }

    pub fn size(&self) -> Result<u64> {
        (&self.file).seek(SeekFrom::End(0)).doing(|| format!("measure {self}"))
    }

    /// As `major:minor`.
    pub(super) fn number(&self) -> Result<String> {
        attribute(&self.name, "dev").doing(|| format!("read the number of {self}"))
    }

    pub fn flush(&self) -> Result<()> {
        self.file.sync_all().doing(|| format!("flush {self}"))
    }

    /// Flushes, then makes the next read go to the device.
    pub fn forget_cache(&self) -> Result<()> {
        ioctl::plain(&self.file, BLKFLSBUF).map(drop).doing(|| format!("flush {self}"))
    }

    /// Reads the first block past the page cache, and says whether that ends in an I/O error.
    pub fn fails_to_read(&self) -> bool {
        #[repr(align(4096))]
        struct Block([u8; 4096]);
        let direct = File::options().read(true).custom_flags(libc::O_DIRECT).open(self.path());
        let read = direct.and_then(|file| file.read_at(&mut Block([0; 4096]).0, 0));
        read.is_err_and(|error| Errno::from_io_error(&error) == Some(Errno::IO))
    }

    /// Asks a SCSI disk for its size again. Most announce a change by themselves, so a failure is no error.
    pub fn rescan(&self) {
        let _ = fs::write(sysfs(&self.name).join("device/rescan"), "1");
    }

    /// Whether a mounted filesystem or a tool holds the device, in any namespace.
    pub fn is_held_exclusively(&self) -> Result<bool> {
        match File::options().read(true).custom_flags(libc::O_EXCL).open(self.path()) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Ok(true),
            other => other.map(|_| false).doing(|| format!("open {self}")),
        }
    }

    /// A number that grows with every sector written or discarded.
    pub fn changes(&self) -> Result<u64> {
        changes_of(&self.name)
    }

    pub fn into_file(self) -> File {
        self.file
    }
}

/// See [`BlockDevice::changes`].
pub fn changes_of(device: &str) -> Result<u64> {
    const SECTORS_WRITTEN: usize = 6;
    const SECTORS_DISCARDED: usize = 13;
    let action = || format!("read the counters of /dev/{device}");
    let counters = attribute(device, "stat").doing(action)?;
    let counter = |index| counters.split_whitespace().nth(index)?.parse::<u64>().ok();
    let sum = counter(SECTORS_WRITTEN).zip(counter(SECTORS_DISCARDED)).map(|(a, b)| a.wrapping_add(b));
    sum.ok_or(io::ErrorKind::InvalidData).doing(action)
}

impl fmt::Display for BlockDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "/dev/{}", self.name)
    }
}

/// The kernel's names for all whole disks.
pub fn names() -> Result<Vec<String>> {
    super::files::names_in(Path::new("/sys/block"))
}

/// The kernel's name for the block device that a path leads to.
pub fn name_behind(path: &Path) -> Option<String> {
    let number = path.metadata().ok().filter(|found| found.file_type().is_block_device())?.rdev();
    name_of_number(&format!("{}:{}", rustix::fs::major(number), rustix::fs::minor(number)))
}

/// `number` is `major:minor`.
pub(super) fn name_of_number(number: &str) -> Option<String> {
    Some(fs::read_link(format!("/sys/dev/block/{number}")).ok()?.file_name()?.to_str()?.to_owned())
}

/// The disk that a partition lies on, or the device itself if it is not a partition.
pub fn whole_disk(device: &str) -> String {
    let parent = || Some(sysfs(device).canonicalize().ok()?.parent()?.file_name()?.to_str()?.to_owned());
    attribute(device, "partition").ok().and_then(|_| parent()).unwrap_or_else(|| device.to_owned())
}

/// The size of the sectors of a device, or of the disk that it is a partition of.
pub fn sector_bytes(device: &str) -> Option<u32> {
    attribute(&whole_disk(device), "queue/logical_block_size").ok()?.parse().ok()
}

/// The same for the device that holds a file. `None` on a filesystem that names none, such as btrfs or NFS.
pub fn sector_bytes_under(file: &File) -> Option<u32> {
    let number = file.metadata().ok()?.dev();
    sector_bytes(&name_of_number(&format!("{}:{}", rustix::fs::major(number), rustix::fs::minor(number)))?)
}

/// `blockdev --setro` sets this mark. Most marked devices open for writing, and then refuse each write.
pub fn is_marked_read_only(device: &str) -> Result<bool> {
    attribute(device, "ro").map(|mark| mark != "0").doing(|| format!("read the flags of /dev/{device}"))
}

/// Reads the size from sysfs, because opening some devices has side effects.
pub fn size_of(device: &str) -> Result<u64> {
    let sectors = attribute(device, "size").and_then(|text| text.parse::<u64>().map_err(io::Error::other));
    sectors.map(|sectors| sectors * 512).doing(|| format!("measure {device}"))
}

#[derive(PartialEq)]
pub enum Serial {
    Known(String),
    /// The device has no hardware behind it, like a loop device.
    Virtual,
    Unknown,
}

impl fmt::Display for Serial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Self::Known(serial) = self { write!(f, "{serial:?}") } else { f.write_str("unknown") }
    }
}

pub fn vendor(device: &str) -> Option<String> {
    attribute(device, "device/vendor").ok().map(|padded| padded.trim().to_owned())
}

pub fn serial(device: &str) -> Serial {
    let folder = sysfs(device);
    // SCSI's Unit Serial Number page has a header of four bytes.
    let scsi = fs::read(folder.join("device/vpd_pg80")).ok().and_then(|page| Some(page.get(4..)?.to_vec()));
    match scsi.or_else(|| fs::read(folder.join("serial")).ok()) {
        Some(bytes) => Serial::Known(String::from_utf8_lossy(&bytes).trim_matches([' ', '\0', '\n']).to_owned()),
        None if folder.canonicalize().is_ok_and(|real| real.starts_with("/sys/devices/virtual")) => Serial::Virtual,
        None => Serial::Unknown,
    }
}

/// Reads `N` bytes, or returns all zeros if the file ends before them.
pub(super) fn read_at<const N: usize>(file: &File, offset: u64) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    match file.read_exact_at(&mut bytes, offset) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok([0; N]),
        other => other.map(|()| bytes).doing(|| format!("read the volume at byte {offset}")),
    }
}

pub(super) fn sysfs(device: &str) -> PathBuf {
    Path::new("/sys/class/block").join(device)
}

/// One of a device's files in sysfs.
pub(super) fn attribute(device: &str, name: &str) -> io::Result<String> {
    let bytes = fs::read(sysfs(device).join(name))?;
    Ok(String::from_utf8_lossy(&bytes).trim_end_matches('\n').to_owned())
}

/// A container's own /dev lacks the devices that appeared after it started. `folder` is the device's, in sysfs.
pub(super) fn make_node_if_missing(path: &Path, folder: &Path) -> io::Result<()> {
    if path.exists() {
        return Ok(());
    }
    let kind = if folder.starts_with(sysfs("")) { FileType::BlockDevice } else { FileType::CharacterDevice };
    let number = device_number(folder)?;
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    match rustix::fs::mknodat(CWD, path, kind, Mode::RUSR | Mode::WUSR, number) {
        Err(Errno::EXIST) => Ok(()),
        other => Ok(other?),
    }
}

fn device_number(folder: &Path) -> io::Result<u64> {
    let text = fs::read_to_string(folder.join("dev"))?;
    let numbers = text.trim().split_once(':').and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
    numbers.map(|(major, minor)| rustix::fs::makedev(major, minor)).ok_or(io::ErrorKind::InvalidData.into())
}
