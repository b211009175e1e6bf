//! Btrfs, on a single device.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use linux_raw_sys::general::BTRFS_SUPER_MAGIC;
use linux_raw_sys::ioctl::FITHAW;
use rustix::ioctl::opcode;
use rustix::process::{Pid, WaitOptions, waitpid};

use super::FormatOptions;
use crate::host::{BlockDevice, Context, Result, Tool, ioctl, read_at};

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
const TOTAL_BYTES: u64 = SUPERBLOCK + 0x70;

const OLDEST_KERNEL: (u32, u32) = (5, 12);
const LARGEST_SECTOR: u64 = 64 << 10;

/// The kernel resizes to nothing smaller, and no tool grows an unmounted btrfs.
pub(super) const SMALLEST_RESIZE: u64 = 256 << 20;

#[repr(C)]
struct ResizeArguments {
    _unused: i64,
    size: [u8; 4088],
}

pub(super) fn is_on(content: &File) -> Result<bool> {
    Ok(&read_at(content, MAGIC)? == b"_BHRfS_M")
}

pub(super) fn format(device: &BlockDevice, options: &FormatOptions) -> Result<()> {
    let features = MKFS.ask(&["-Olist-all"], device.path())?;
    let turned_off: Vec<_> = features.lines().filter_map(newer_default).map(|name| format!("-O^{name}")).collect();
    let defaults: Vec<_> = ["-q", "-f", "-K"].into_iter().chain(turned_off.iter().map(String::as_str)).collect();
    MKFS.run(&options.after(&defaults, &[]), device.path())
}

/// The feature in a line such as `block-group-tree - ... (compat=6.1, default=6.19)`, if mkfs turns it on unasked and
/// the oldest kernel cannot mount it.
fn newer_default(line: &str) -> Option<&str> {
    let (_, versions) = line.split_once("compat=").filter(|(_, versions)| versions.contains("default="))?;
    let mut numbers = versions.split(['.', ',', ')']).map(|number| number.parse::<u32>().ok());
    let first_kernel = (numbers.next()??, numbers.next()??);
    line.split(' ').next().filter(|_| first_kernel > OLDEST_KERNEL)
}

pub(super) fn grow(root: &File, device: &BlockDevice) -> Result<()> {
    // Below `SMALLEST_RESIZE` the kernel refuses even a resize that would change nothing.
    if device.size()? < u64::from_le_bytes(read_at(device.file(), TOTAL_BYTES)?).saturating_add(LARGEST_SECTOR) {
        return Ok(());
    }
    let mut arguments = ResizeArguments { _unused: 0, size: [0; 4088] };
    arguments.size[..3].copy_from_slice(b"max");
    // SAFETY: the request reads one `ResizeArguments`.
    unsafe { ioctl::with(root, RESIZE, &mut arguments) }.doing(|| format!("grow btrfs on {device}"))
}

pub(super) fn holds(file: impl AsFd) -> bool {
    rustix::fs::fstatfs(file).is_ok_and(|found| found.f_type as u32 == BTRFS_SUPER_MAGIC)
}

/// Btrfs reads its superblock as it thaws, and turns read-only if a kill interrupts that read. So the thaw runs in a
/// child, which survives a kill of this process. Returns whether it succeeded.
pub(super) fn thaw_in_child(root: &File) -> bool {
    // SAFETY: the child makes only raw syscalls, allocates nothing and never returns.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            // The child must not keep this process's locks and sockets.
            let has_root = libc::dup2(root.as_raw_fd(), 0) == 0;
            libc::syscall(libc::SYS_close_range, 1u32, u32::MAX, 0u32);
            libc::_exit(i32::from(!has_root || libc::ioctl(0, FITHAW as _, 0usize) != 0));
        }
        child
    };
    let Some(child) = Pid::from_raw(child.max(0)) else { return false };
    let ended = rustix::io::retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
    matches!(ended, Ok(Some((_, status))) if status.exit_status() == Some(0))
}

/// Any user can make a read-only subvolume, from which not even root can remove a file. Other folders are left alone.
pub fn make_subvolume_writable(root: OwnedFd) -> Result<()> {
    if !holds(&root) {
        return Ok(());
    }
    // SAFETY: the request reads one u64.
    unsafe { ioctl::with(root, SET_SUBVOLUME_FLAGS, &mut 0u64) }.doing(|| "make a subvolume writable".into())
}

pub(super) fn has_log(content: &File) -> Result<bool> {
    Ok(read_at(content, LOG_ROOT)? != [0; 8])
}

/// Gives the copy of a btrfs image a UUID of its own: before Linux 6.7, two with one UUID cannot both be mounted.
/// Other images are left alone.
pub fn renew_identity(image: &File, path: &Path) -> Result<()> {
    if !is_on(image)? {
        Ok(())
    } else if has_log(image)? {
        renew_identity_keeping_log(image)
    } else {
        TUNE.run(&["-m"], path)
    }
}

/// Like [`renew_identity`], for a passing copy that is only to be read. It needs no tool, and writes one block.
pub fn change_uuid(copy: &BlockDevice) -> Result<()> {
    if is_on(copy.file())? { renew_identity_keeping_log(copy.file()).and_then(|()| copy.flush()) } else { Ok(()) }
}

/// `btrfstune -m` commits a transaction, which would invalidate the log. This changes only the superblock, where the
/// old UUID becomes the metadata UUID. The first mount updates the spare superblocks.
/// See <https://btrfs.readthedocs.io/en/latest/dev/On-disk-format.html#superblock>.
fn renew_identity_keeping_log(image: &File) -> Result<()> {
    const CHECKSUM: Range<usize> = 0..0x20;
    const UUID: Range<usize> = 0x20..0x30;
    const CHECKSUM_TYPE: Range<usize> = 0xC4..0xC6;
    const METADATA_UUID: usize = 0x23B;
    /// Bit 10 of the incompatible features, as a byte and a mask.
    const HAS_METADATA_UUID: (usize, u8) = (0xBC + 1, 1 << 2);

    let mut superblock: [u8; 4096] = read_at(image, SUPERBLOCK)?;
    let checksum = |superblock: &[u8]| crc32c::crc32c(&superblock[CHECKSUM.end..]).to_le_bytes();
    // Stowage formats with CRC-32C. A new checksum must not vouch for a damaged superblock.
    if superblock[CHECKSUM_TYPE] != [0, 0] || superblock[..4] != checksum(&superblock) {
        return Ok(());
    }
    if superblock[HAS_METADATA_UUID.0] & HAS_METADATA_UUID.1 == 0 {
        superblock[HAS_METADATA_UUID.0] |= HAS_METADATA_UUID.1;
        superblock.copy_within(UUID, METADATA_UUID);
    }
    let action = || "give the copy a UUID of its own".to_owned();
    rustix::rand::getrandom(&mut superblock[UUID], rustix::rand::GetRandomFlags::empty()).doing(action)?;
    let renewed = checksum(&superblock);
    superblock[..4].copy_from_slice(&renewed);
    image.write_all_at(&superblock, SUPERBLOCK).doing(action)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rustix::process::{Signal, kill_process};

    use super::*;
    use crate::host::filesystem::scratch::Scratch;
    use crate::host::filesystem::{freeze, thaw};

    #[test]
    fn a_kill_during_a_thaw_leaves_the_filesystem_writable() {
        let scratch = Scratch::mount("btrfs", "128M");
        let root = File::open(scratch.point()).unwrap();
        scratch.detach();
        let mut random = fastrand::Rng::with_seed(1);

        for _ in 0..300 {
            // SAFETY: the child keeps to syscalls until one fails, and never returns.
            let child = unsafe {
                let child = libc::fork();
                if child == 0 {
                    while freeze(&root).and_then(|()| thaw(&root)).is_ok() {}
                    libc::_exit(0);
                }
                Pid::from_raw(child).unwrap()
            };
            std::thread::sleep(Duration::from_micros(random.u64(..5000)));
            kill_process(child, Signal::KILL).unwrap();
            waitpid(Some(child), WaitOptions::empty()).unwrap();
            thaw(&root).unwrap();
        }

        std::fs::write(crate::host::path_through(&root).join("file"), "written").unwrap();
    }
}
