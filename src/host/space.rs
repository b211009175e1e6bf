//! How full a filesystem is, and setting space in it aside.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use linux_raw_sys::general::{BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, TMPFS_MAGIC, XFS_SUPER_MAGIC};
use linux_raw_sys::ioctl::{BTRFS_IOC_START_SYNC, BTRFS_IOC_WAIT_SYNC};
use rustix::fs::{self, FallocateFlags, IFlags, SeekFrom};
use rustix::io::Errno;

use super::{Context, Result, ioctl};

#[derive(Clone, Copy)]
pub struct Usage {
    pub total: u64,
    pub used: u64,
    pub available: u64,
}

pub struct Space {
    pub bytes: Usage,
    pub inodes: Usage,
}

impl Space {
    pub fn at(path: &Path) -> Result<Self> {
        let stats = fs::statvfs(path).doing(|| format!("measure the filesystem at {path:?}"))?;
        let usage = |total: u64, free: u64, available: u64, unit: u64| Usage {
            total: total.saturating_mul(unit),
            used: total.saturating_sub(free).saturating_mul(unit),
            available: available.saturating_mul(unit),
        };
        Ok(Self {
            bytes: usage(stats.f_blocks, stats.f_bfree, stats.f_bavail, stats.f_frsize),
            inodes: usage(stats.f_files, stats.f_ffree, stats.f_favail, 1),
        })
    }
}

/// Allocates blocks for the holes in a range. Returns false if the filesystem cannot. The file may or may not grow.
pub fn allocate(file: &File, range: Range<u64>) -> rustix::io::Result<bool> {
    // A failure should leave the length alone, but NFS takes no flag for that.
    for flags in [FallocateFlags::KEEP_SIZE, FallocateFlags::empty()] {
        match fs::fallocate(file, flags, range.start, range.end - range.start) {
            Err(Errno::OPNOTSUPP) => {}
            other => return other.map(|()| true),
        }
    }
    Ok(false)
}

/// Has btrfs overwrite the blocks of this file, which must be empty, in place. It would otherwise need new ones for each
/// write, whatever was allocated. Other filesystems are left alone.
pub fn set_no_cow(file: &File) -> rustix::io::Result<()> {
    if fs::fstatfs(file)?.f_type as u32 != BTRFS_SUPER_MAGIC {
        return Ok(());
    }
    // A file cannot be both compressed and overwritten in place.
    let flags = fs::ioctl_getflags(file)? - IFlags::COMPRESSED;
    fs::ioctl_setflags(file, flags)?;
    fs::ioctl_setflags(file, flags | IFlags::NOCOW)
}

/// Btrfs counts an allocation only once its transaction is committed. This commits it without flushing others' data.
pub fn update_free_space(file: &File) -> rustix::io::Result<()> {
    if fs::fstatfs(file)?.f_type as u32 != BTRFS_SUPER_MAGIC {
        return Ok(());
    }
    let mut transaction = 0u64;
    // SAFETY: the first request writes one u64, and the second reads it.
    unsafe {
        ioctl::with(file, BTRFS_IOC_START_SYNC, &mut transaction)?;
        ioctl::with(file, BTRFS_IOC_WAIT_SYNC, &mut transaction)
    }
}

pub fn has_no_cow(file: &File) -> bool {
    fs::ioctl_getflags(file).is_ok_and(|flags| flags.contains(IFlags::NOCOW))
}

pub fn punch_hole(file: &File, range: Range<u64>) -> rustix::io::Result<()> {
    fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, range.start, range.end - range.start)
}

/// Makes a buffer's worth of a file read as zeros, with a hole where the filesystem has those.
pub fn clear(file: &File, range: Range<u64>) -> std::io::Result<()> {
    match punch_hole(file, range.clone()) {
        Err(Errno::NOTSUP) => file.write_all_at(&vec![0; (range.end - range.start) as usize], range.start),
        other => Ok(other?),
    }
}

/// The subvolumes of one btrfs have device numbers of their own, so there it goes by the size.
pub fn are_on_one_filesystem(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| {
        let (found, filesystem) = (fs::stat(path).ok()?, fs::statfs(path).ok()?);
        Some(if filesystem.f_type as u32 == BTRFS_SUPER_MAGIC { (0, filesystem.f_blocks) } else { (found.st_dev, 0) })
    };
    identity(one).is_some_and(|it| Some(it) == identity(other))
}

/// Frees the blocks that [`allocate`] gave and nothing has written to. The file must have no writer.
pub fn release_unwritten(file: &File) -> rustix::io::Result<()> {
    let (mut offset, length) = (0, fs::seek(file, SeekFrom::End(0))?);
    while offset < length {
        let start = fs::seek(file, SeekFrom::Hole(offset))?;
        offset = match fs::seek(file, SeekFrom::Data(start)) {
            Err(Errno::NXIO) => length,
            other => other?,
        };
        if start < offset {
            punch_hole(file, start..offset)?;
        }
    }
    Ok(())
}

/// Where a filesystem puts a write to a block that a file has already.
#[derive(Clone, Copy, PartialEq)]
pub enum Overwrite {
    InPlace,
    InPlaceUnlessShared,
    /// The write goes to a new block, so every write needs room.
    Elsewhere,
    /// The filesystem does not say, as with a file server.
    Unknown,
}

impl Overwrite {
    pub fn of(file: &File) -> Result<Self> {
        const ZFS_SUPER_MAGIC: u32 = 0x2FC1_2FC1;
        Ok(match fs::fstatfs(file).doing(|| "identify a file's filesystem".into())?.f_type as u32 {
            EXT4_SUPER_MAGIC | TMPFS_MAGIC => Self::InPlace,
            XFS_SUPER_MAGIC => Self::InPlaceUnlessShared,
            BTRFS_SUPER_MAGIC if has_no_cow(file) => Self::InPlaceUnlessShared,
            BTRFS_SUPER_MAGIC | ZFS_SUPER_MAGIC => Self::Elsewhere,
            _ => Self::Unknown,
        })
    }

    pub fn is_in_place(self) -> bool {
        matches!(self, Self::InPlace | Self::InPlaceUnlessShared)
    }
}
