//! Loop devices.
//!
//! A new device lasts only while it is open or holds a mounted filesystem, so a kill cannot leak it. It carries a
//! tag in the kernel, by which a later process knows it as its own.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO, LO_FLAGS_READ_ONLY, LOOP_CLR_FD, LOOP_CONFIGURE, LOOP_CTL_GET_FREE,
    LOOP_GET_STATUS64, LOOP_SET_CAPACITY, LOOP_SET_STATUS64, loop_config, loop_info64,
};
use rustix::io::Errno;

use super::block_device::{self, attribute};
use super::filesystem::Allocation;
use super::{
    BlockDevice, Context, Namespace, Result, device_mapper, discards, files, ioctl, luks, space, wait_briefly,
};

const AUTOCLEAR: u32 = LO_FLAGS_AUTOCLEAR as u32;

/// What a device has unless it is told otherwise.
pub const SECTOR_BYTES: u32 = 512;

/// Another process may take a free device between our finding it and our configuring it.
const ATTACH_ATTEMPTS: usize = 1000;

const VIEW_TAG: &str = "stowage:read-only";

pub struct LoopDevice(BlockDevice);

impl LoopDevice {
    /// The device keeps the open file, and with it any `flock` taken on it. A tag has at most 63 bytes. A sparse
    /// file gets a device that takes discards.
    pub fn attach(backing: &File, tag: &str, sector_bytes: u32, allocation: Allocation) -> Result<Self> {
        Self::configure(backing, tag, 0, sector_bytes, allocation)
    }

    /// A device for what writers overwrite during a passing snapshot. Its file has no name, so a kill leaves none.
    pub fn for_snapshot(folder: &File, bytes: u64, sector_bytes: u32) -> Result<Self> {
        let file = files::nameless_file(folder)?;
        let reserve = space::set_no_cow(&file).and_then(|()| space::allocate(&file, 0..bytes));
        reserve
            .and_then(|_| rustix::fs::ftruncate(&file, bytes))
            .doing(|| "reserve space for a passing snapshot".into())?;
        Self::attach(&file, "stowage:snapshot", sector_bytes, Allocation::Sparse)
    }

    /// A device that shows `base` and refuses writes. A read-only mount of a device file would not refuse them.
    pub fn read_only_view(base: &BlockDevice) -> Result<Self> {
        match Self::refresh_view(base)? {
            // The view has its own page cache, which a new reader must not inherit.
            Some(view) => view.0.forget_cache().map(|()| view),
            None => {
                let sector_bytes = block_device::sector_bytes(base.name()).unwrap_or(SECTOR_BYTES);
                Self::configure(base.file(), VIEW_TAG, LO_FLAGS_READ_ONLY as u32, sector_bytes, Allocation::Sparse)
            }
        }
    }

    /// Gives the read-only view of `base`, if there is one, the size that `base` has now.
    pub fn refresh_view(base: &BlockDevice) -> Result<Option<Self>> {
        let view = Self::find(Path::new(base.name()), VIEW_TAG)?;
        view.iter().try_for_each(Self::refresh_size)?;
        Ok(view)
    }

    fn configure(backing: &File, tag: &str, flags: u32, block_size: u32, allocation: Allocation) -> Result<Self> {
        let control = File::open("/dev/loop-control")
            .doing(|| "open /dev/loop-control (load the loop module, and give a container the host's /dev)".into())?;
        let mut info = empty_info();
        // The kernel falls back to buffered I/O where the pool cannot do direct I/O.
        info.lo_flags = flags | AUTOCLEAR | LO_FLAGS_DIRECT_IO as u32;
        info.lo_file_name.iter_mut().take(63).zip(tag.bytes()).for_each(|(slot, byte)| *slot = byte);
        let fd = backing.as_raw_fd().cast_unsigned();
        let mut config = loop_config { fd, block_size, info, __reserved: [0; 8] };
        let mut tried = Vec::new();
        for _ in 0..ATTACH_ATTEMPTS {
            let number = match allocation {
                Allocation::Full => discards::free_device(&control, &tried)?,
                Allocation::Sparse => {
                    ioctl::plain(&control, LOOP_CTL_GET_FREE).doing(|| "find a free loop device".into())?
                }
            };
            tried.push(number);
            let name = format!("loop{number}");
            if allocation == Allocation::Sparse
                && discards::are_off(&name)
                && wait_briefly(|| Ok(discards::remove(number) || backing_file(&name).is_some()))?
            {
                continue;
            }
            let device = match BlockDevice::open(&name) {
                // It is being torn down or removed.
                Err(error) if matches!(error.errno(), Some(Errno::NXIO | Errno::NOENT | Errno::NODEV)) => continue,
                other => other?,
            };
            // SAFETY: LOOP_CONFIGURE reads one `loop_config`.
            match unsafe { ioctl::with(device.file(), LOOP_CONFIGURE, &mut config) } {
                Err(Errno::BUSY) => {}
                other => return other.doing(|| format!("set up {device}")).map(|()| Self(device)),
            }
        }
        Err(Errno::AGAIN).doing(|| "get a free loop device".into())
    }

    /// The device with this tag whose backing file's path ends in `tail`.
    pub fn find(tail: &Path, tag: &str) -> Result<Option<Self>> {
        let usable = |name: &String| match Self::open_matching(name, tail, tag) {
            // The backing file is lost, so the device is useless and its tag cannot be read.
            Err(error) if has_lost_its_file(&error) => None,
            other => other.transpose(),
        };
        backed_by(tail)?.iter().find_map(usable).transpose()
    }

    fn open_matching(name: &str, tail: &Path, tag: &str) -> Result<Option<Self>> {
        let Some(device) = unless_gone(BlockDevice::open(name))?.map(Self) else { return Ok(None) };
        // Until it was open, the device could be freed and given to another volume.
        if !is_backed_by(name, tail) {
            return Ok(None);
        }
        let is_tagged = |info: loop_info64| info.lo_file_name.split(|&byte| byte == 0).next() == Some(tag.as_bytes());
        Ok(unless_gone(device.info())?.is_some_and(is_tagged).then_some(device))
    }

    pub fn device(&self) -> &BlockDevice {
        &self.0
    }

    pub fn into_device(self) -> BlockDevice {
        self.0
    }

    /// Keeps the device until [`release_unused`]. A bind mount of its device file does not hold it open.
    pub fn pin(&self) -> Result<()> {
        let mut info = self.info()?;
        if info.lo_flags & AUTOCLEAR != 0 {
            info.lo_flags &= !AUTOCLEAR;
            // SAFETY: LOOP_SET_STATUS64 reads one `loop_info64`.
            unsafe { ioctl::with(self.0.file(), LOOP_SET_STATUS64, &mut info) }.doing(|| format!("keep {}", self.0))?;
        }
        Ok(())
    }

    pub fn is_pinned(&self) -> Result<bool> {
        Ok(self.info()?.lo_flags & AUTOCLEAR == 0)
    }

    /// Makes the device as large as its backing file is now.
    pub fn refresh_size(&self) -> Result<()> {
        ioctl::plain(self.0.file(), LOOP_SET_CAPACITY).map(drop).doing(|| format!("resize {}", self.0))
    }

    /// The device goes when its last user closes it.
    fn detach(self) -> Result<()> {
        match ioctl::plain(self.0.file(), LOOP_CLR_FD) {
            Err(Errno::NXIO) => Ok(()),
            other => other.map(drop).doing(|| format!("detach {}", self.0)),
        }
    }

    fn info(&self) -> Result<loop_info64> {
        let mut info = empty_info();
        // SAFETY: LOOP_GET_STATUS64 writes one `loop_info64`.
        unsafe { ioctl::with(self.0.file(), LOOP_GET_STATUS64, &mut info) }.doing(|| format!("query {}", self.0))?;
        Ok(info)
    }
}

/// Detaches the devices that [`LoopDevice::find`] would find, with their mappings and read-only views, where no mount uses them.
pub fn release_unused(tail: &Path, tag: &str, namespace: &Namespace) -> Result<()> {
    for name in backed_by(tail)? {
        let stored = device_mapper::over(&name).unwrap_or_else(|| name.clone());
        let top = luks::over(&stored).unwrap_or_else(|| stored.clone());
        let views = backed_by(Path::new(&top))?;
        let is_concerned = |device: String| device == top || views.contains(&device);
        let table = namespace.mounts_covering(|mount| mount.kernel_device_name().is_some_and(is_concerned))?;
        let is_mounted = |name: &String| table.iter().any(|mount| mount.kernel_device_name().as_ref() == Some(name));
        // Reading a device's tag stats its file, which hangs if that is on a lost server. So ask only when needed.
        if views.iter().all(is_mounted) && (is_mounted(&top) || !views.is_empty()) {
            continue;
        }
        // Another pool may have a volume of the same name. Its device and view must be left alone.
        let own = match LoopDevice::open_matching(&name, tail, tag) {
            // The backing file is lost, so the device is useless and its tag cannot be read.
            Err(error) if has_lost_its_file(&error) => unless_gone(BlockDevice::open(&name))?.map(LoopDevice),
            other => other?,
        };
        let Some(device) = own else { continue };
        release_unused_views(&top, namespace)?;
        if !is_mounted(&top) && backed_by(Path::new(&top))?.is_empty() {
            luks::release_over(&stored)?;
            device_mapper::release(&name)?;
            device.detach()?;
            wait_briefly(|| Ok(!is_backed_by(&name, tail)))?;
        }
    }
    Ok(())
}

pub fn release_unused_views(base: &str, namespace: &Namespace) -> Result<()> {
    release_unused(Path::new(base), VIEW_TAG, namespace)
}

/// Asking for a device's tag stats its file. That fails on a lost server, and on a filesystem that has shut down.
fn has_lost_its_file(error: &super::Error) -> bool {
    error.is_lost_for_good() || error.errno() == Some(Errno::IO)
}

fn empty_info() -> loop_info64 {
    // SAFETY: the struct holds only integers, so all zeros is a value of it.
    unsafe { std::mem::zeroed() }
}

/// A device that is being torn down cannot be opened or queried.
fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.errno() == Some(Errno::NXIO) => Ok(None),
        other => other.map(Some),
    }
}

/// The names of all loop devices, whoever made them, whose backing file's path ends in `tail`.
fn backed_by(tail: &Path) -> Result<Vec<String>> {
    Ok(block_device::names()?.into_iter().filter(|name| is_backed_by(name, tail)).collect())
}

/// Whether any loop device has `file`, which is at `path`. In another mount namespace, that path may be another file's.
pub fn is_attached(path: &Path, file: &File) -> Result<bool> {
    let status = file.metadata().doing(|| format!("inspect {path:?}"))?;
    for name in backed_by(path)? {
        if backing(&name)?.is_some_and(|it| (it.device, it.inode) == (status.dev(), status.ino())) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn is_backed_by(device: &str, tail: &Path) -> bool {
    backing_file(device).is_some_and(|path| path.ends_with(tail))
}

/// Only the end of the path can be trusted: its start depends on the mount namespace that opened the file. Reading
/// it does not touch the file's filesystem.
pub fn backing_file(device: &str) -> Option<PathBuf> {
    let path = attribute(device, "loop/backing_file").ok()?;
    Some(path.strip_suffix(" (deleted)").unwrap_or(&path).into())
}

/// The device that a read-only view shows, or `device` itself if it is not a view.
pub fn base_of(device: &str) -> String {
    let backing = backing_file(device).and_then(|path| Some(path.file_name()?.to_str()?.to_owned()));
    backing.filter(|name| attribute(name, "dev").is_ok()).unwrap_or_else(|| device.to_owned())
}

pub struct Backing {
    /// The file's `st_dev` and `st_ino`.
    pub device: u64,
    pub inode: u64,
    /// See [`LoopDevice::pin`].
    pub is_pinned: bool,
}

/// What a device is attached to, whoever attached it. This stats the file, and so hangs if that is on a lost server.
pub fn backing(name: &str) -> Result<Option<Backing>> {
    let info = unless_gone(BlockDevice::open_read_only(name).and_then(|device| LoopDevice(device).info()))?;
    Ok(info.map(|it| Backing { device: it.lo_device, inode: it.lo_inode, is_pinned: it.lo_flags & AUTOCLEAR == 0 }))
}
