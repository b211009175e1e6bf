//! Btrfs, on a single device.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::ioctl::opcode;

use super::FormatOptions;
use crate::host::block_device::read_at;
use crate::host::tool::Tool;
use crate::host::{BlockDevice, Context, Result, ioctl};

const MKFS: Tool = Tool { name: "mkfs.btrfs", package: "btrfs-progs" };
const TUNE: Tool = Tool { name: "btrfstune", package: "btrfs-progs" };
pub(super) const TOOLS: &[Tool] = &[MKFS, TUNE];
const RESIZE: u32 = opcode::write::<ResizeArguments>(0x94, 3);
const SET_SUBVOLUME_FLAGS: u32 = opcode::write::<u64>(0x94, 26);

/// The inode number of the root of every subvolume.
pub const SUBVOLUME_INODE: u64 = 256;

const SUPERBLOCK: u64 = 0x10000;
const MAGIC: u64 = SUPERBLOCK + 0x40;
const LOG_ROOT: u64 = SUPERBLOCK + 0x60;

#[repr(C)]
struct ResizeArguments {
    _unused: i64,
    size: [u8; 4088],
}

pub(super) fn is_on(content: &File) -> Result<bool> {
    Ok(&read_at(content, MAGIC)? == b"_BHRfS_M")
}

pub(super) fn format(device: &BlockDevice, options: &FormatOptions) -> Result<()> {
    MKFS.run(&options.after(&["-q", "-f", "-K"], &[]), device.path())
}

pub(super) fn grow(root: &File, device: &BlockDevice) -> Result<()> {
    let mut arguments = ResizeArguments { _unused: 0, size: [0; 4088] };
    arguments.size[..3].copy_from_slice(b"max");
    // SAFETY: the request reads one `ResizeArguments`.
    unsafe { ioctl::with(root, RESIZE, &mut arguments) }.map(drop).doing(|| format!("grow btrfs on {device}"))
}

/// Any user can make a read-only subvolume, from which not even root can remove a file. Other folders are left alone.
pub fn make_subvolume_writable(root: OwnedFd) -> Result<()> {
    if !rustix::fs::fstatfs(&root).is_ok_and(|found| found.f_type as u32 == linux_raw_sys::general::BTRFS_SUPER_MAGIC) {
        return Ok(());
    }
    // SAFETY: the request reads one u64.
    unsafe { ioctl::with(root, SET_SUBVOLUME_FLAGS, &mut 0u64) }.map(drop).doing(|| "make a subvolume writable".into())
}

/// Gives the copy of a btrfs image a UUID of its own: before Linux 6.7, two with one UUID cannot both be mounted.
/// Other images are left alone, and so is one with a log to replay, which the change would invalidate.
pub fn renew_identity(image: &File, path: &Path) -> Result<()> {
    if is_on(image)? && read_at(image, LOG_ROOT)? == [0; 8] { TUNE.run(&["-m"], path) } else { Ok(()) }
}
