//! ext4. The superblock's layout is at <https://docs.kernel.org/filesystems/ext4/super.html>.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::ioctl::opcode;

use super::{Allocation, FormatOptions};
use crate::host::block_device::name_of_number;
use crate::host::{BlockDevice, Context, Result, Tool, ioctl, read_at};

const MKFS: Tool = Tool { name: "mkfs.ext4", package: "e2fsprogs" };
const FSCK: Tool = Tool { name: "e2fsck", package: "e2fsprogs" };
const RESIZE: Tool = Tool { name: "resize2fs", package: "e2fsprogs" };
pub(super) const TOOLS: &[Tool] = &[MKFS, FSCK, RESIZE];
const RESIZE_FS: u32 = opcode::write::<u64>(b'f', 16);

/// The whole feature set, so that a newer mke2fs adds none that Linux 5.12 or an older `e2fsck` does not know.
const FEATURES: &str = "-Onone,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg,\
    sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum";

const SIGNATURE: u64 = 0xEF53;
const STATE_ERRORS: u64 = 2;
const FEATURE_NEEDS_RECOVERY: u64 = 0x4;
const FEATURE_META_GROUPS: u64 = 0x10;
const FEATURE_64_BIT: u64 = 0x80;

/// How much free space `e2fsck -p` may use, for `lost+found` and for indexes that it rebuilds.
const REPAIR_BYTES: u64 = 1 << 20;

/// Where a little-endian number lies in the superblock.
type Field = Range<usize>;
const BLOCKS_LOW: Field = 0x4..0x8;
const FIRST_DATA_BLOCK: Field = 0x14..0x18;
const LOG_BLOCK_SIZE: Field = 0x18..0x1C;
const BLOCKS_PER_GROUP: Field = 0x20..0x24;
const INODES_PER_GROUP: Field = 0x28..0x2C;
const MAGIC: Field = 0x38..0x3A;
const STATE: Field = 0x3A..0x3C;
const INODE_BYTES: Field = 0x58..0x5A;
const INCOMPATIBLE_FEATURES: Field = 0x60..0x64;
const RESERVED_DESCRIPTOR_BLOCKS: Field = 0xCE..0xD0;
const DESCRIPTOR_BYTES: Field = 0xFE..0x100;
const FIRST_META_GROUP: Field = 0x104..0x108;
const JOURNAL_BYTES_HIGH: Field = 0x148..0x14C;
const JOURNAL_BYTES_LOW: Field = 0x14C..0x150;
const BLOCKS_HIGH: Field = 0x150..0x154;
const ERROR_COUNT: Field = 0x194..0x198;

struct Superblock([u8; 1024]);

impl Superblock {
    fn read(content: &File) -> Result<Self> {
        read_at(content, 1024).map(Self)
    }

    fn number(&self, field: Field) -> u64 {
        little_endian(&self.0[field])
    }

    fn block_bytes(&self) -> u64 {
        1024 << self.number(LOG_BLOCK_SIZE).min(6)
    }

    fn has_feature(&self, feature: u64) -> bool {
        self.number(INCOMPATIBLE_FEATURES) & feature != 0
    }

    fn blocks(&self) -> u64 {
        self.number(BLOCKS_LOW) | if self.has_feature(FEATURE_64_BIT) { self.number(BLOCKS_HIGH) << 32 } else { 0 }
    }

    /// The blocks that hold a group's block bitmap and inode bitmap.
    fn bitmaps(&self, content: &File, group: u64) -> Result<[u64; 2]> {
        let is_64_bit = self.has_feature(FEATURE_64_BIT);
        let size = if is_64_bit { self.number(DESCRIPTOR_BYTES).clamp(64, 1024) } else { 32 };
        let per_block = self.block_bytes() / size;
        let (index, first) = (group / per_block, self.number(FIRST_DATA_BLOCK));
        let is_moved = self.has_feature(FEATURE_META_GROUPS) && index >= self.number(FIRST_META_GROUP).max(1);
        let block = first + if is_moved { index * per_block * self.number(BLOCKS_PER_GROUP) } else { 1 + index };
        let descriptor: [u8; 40] = read_at(content, block * self.block_bytes() + group % per_block * size)?;
        let half = |at: usize| little_endian(&descriptor[at..at + 4]);
        Ok([0, 4].map(|low| half(low) | if is_64_bit { half(low + 0x20) << 32 } else { 0 }))
    }

    /// The tools leave out a last block group that is too small for its own tables. This is an upper bound on that
    /// size, and zero where the last group is partial and can simply be extended.
    fn smallest_growth(&self) -> u64 {
        let (first_block, per_group) = (self.number(FIRST_DATA_BLOCK), self.number(BLOCKS_PER_GROUP).max(1));
        if !self.blocks().saturating_sub(first_block).is_multiple_of(per_group) {
            return 0;
        }
        let inode_table = self.number(INODES_PER_GROUP) * self.number(INODE_BYTES) / self.block_bytes();
        let descriptors =
            self.blocks() / per_group / (self.block_bytes() / 64) + self.number(RESERVED_DESCRIPTOR_BLOCKS);
        inode_table + descriptors + 64
    }
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

pub(super) fn is_on(content: &File) -> Result<bool> {
    let superblock = Superblock::read(content)?;
    // A blank disk decrypts to noise, which has the two bytes of the signature once in 65,536.
    Ok(superblock.number(MAGIC) == SIGNATURE && superblock.number(LOG_BLOCK_SIZE) <= 6)
}

/// Whether the kernel has met damage that no check has repaired since.
pub fn has_errors(device: &BlockDevice) -> Result<bool> {
    let superblock = Superblock::read(device.file())?;
    Ok(superblock.number(STATE) & STATE_ERRORS != 0 || superblock.number(ERROR_COUNT) > 0)
}

/// How many errors the mounted ext4 that holds `path`, or that lies on the device `path`, has met since its last check.
/// Zero for any other filesystem. On some kernels nothing else shows that a journal has been aborted.
pub fn recorded_errors(path: &Path) -> u64 {
    let count = || {
        let status = path.metadata().ok()?;
        let number = if status.is_dir() { status.dev() } else { status.rdev() };
        let name = name_of_number(&format!("{}:{}", rustix::fs::major(number), rustix::fs::minor(number)))?;
        std::fs::read_to_string(format!("/sys/fs/ext4/{name}/errors_count")).ok()?.trim().parse().ok()
    };
    count().unwrap_or(0)
}

pub(super) fn needs_replay(device: &BlockDevice) -> Result<bool> {
    Ok(Superblock::read(device.file())?.has_feature(FEATURE_NEEDS_RECOVERY))
}

pub(super) fn journal_bytes(device: &BlockDevice) -> Result<u64> {
    let superblock = Superblock::read(device.file())?;
    Ok(superblock.number(JOURNAL_BYTES_HIGH) << 32 | superblock.number(JOURNAL_BYTES_LOW))
}

/// The ranges that [`Check::RepairSafely`] may write for the first time: the bitmaps and the first free blocks.
/// Everything else that it changes is already allocated.
pub fn repair_ranges(device: &BlockDevice) -> Result<Vec<Range<u64>>> {
    let superblock = Superblock::read(device.file())?;
    let (block_bytes, first) = (superblock.block_bytes(), superblock.number(FIRST_DATA_BLOCK));
    // The numbers may be damaged, so none is trusted to lie within the device.
    let end = superblock.blocks().min(device.size()? / block_bytes);
    let per_group = superblock.number(BLOCKS_PER_GROUP).max(256);
    let (mut blocks, mut wanted) = (Vec::new(), (REPAIR_BYTES / block_bytes) as usize);
    let mut bitmap = vec![0; block_bytes as usize];
    for (group, start) in (0..).zip((first..end).step_by(per_group as usize)) {
        let bitmaps = superblock.bitmaps(device.file(), group)?;
        blocks.extend(bitmaps);
        if wanted > 0 && bitmaps[0] < end {
            device.file().read_exact_at(&mut bitmap, bitmaps[0] * block_bytes).doing(|| format!("read {device}"))?;
            let is_free = |bit: &u64| bitmap.get(*bit as usize / 8).is_some_and(|byte| byte >> (bit % 8) & 1 == 0);
            let free: Vec<_> = (0..per_group).filter(is_free).take(wanted).map(|bit| start + bit).collect();
            wanted -= free.len();
            blocks.extend(free);
        }
    }
    blocks.retain(|block| *block < end);
    blocks.sort_unstable();
    let runs = blocks.chunk_by(|block, next| *next <= block + 1);
    Ok(runs.map(|run| run[0] * block_bytes..(run[run.len() - 1] + 1) * block_bytes).collect())
}

pub(super) fn format(device: &BlockDevice, allocation: Allocation, options: &FormatOptions) -> Result<()> {
    // Inode tables are not written. A blank device reads as zeros, and the kernel does not rely on that.
    // Before 1.47.4 mke2fs heeds only the last -E, so the user's are joined to ours.
    let (extended, options) = options.take("-E");
    let extended = [&["-Enodiscard,lazy_itable_init=1,lazy_journal_init=1"], &extended[..]].concat().join(",");
    // Without the last two, a small volume would get 1 KiB blocks and dense inode tables, however far it grows.
    let defaults = ["-q", "-F", "-m0", FEATURES, &extended, "-Tdefault", "-b4096"];
    // If its configuration file is missing, mke2fs uses the one that it was built with.
    let mut environment = vec![("MKE2FS_CONFIG", "/nonexistent/mke2fs.conf")];
    if allocation == Allocation::Full {
        // Some versions zero a range by punching a hole. This makes them write the few blocks instead.
        environment.push(("UNIX_IO_NOZEROOUT", "1"));
    }
    MKFS.run_in(&environment, &options.after(&defaults, &["-T"]), device.path())
}

/// Rather than split an unwritten extent, ext4 zeroes up to 32 KiB of it, which a loop device does by punching a hole.
/// This stops that until the filesystem is unmounted.
pub fn stop_zeroing_extents(device: &BlockDevice) -> Result<()> {
    let setting = format!("/sys/fs/ext4/{}/extent_max_zeroout_kb", device.name());
    std::fs::write(&setting, "0").doing(|| format!("write to {setting}"))
}

/// The block count to grow to, if the device has room for more.
fn larger_size(device: &BlockDevice) -> Result<Option<u64>> {
    let superblock = Superblock::read(device.file())?;
    let fitting = device.size()? / 4096 * 4096 / superblock.block_bytes();
    Ok((fitting.saturating_sub(superblock.blocks()) > superblock.smallest_growth()).then_some(fitting))
}

pub fn has_room(device: &BlockDevice) -> Result<bool> {
    Ok(larger_size(device)?.is_some())
}

pub(super) fn grow(root: &File, device: &BlockDevice) -> Result<()> {
    let Some(mut blocks) = larger_size(device)? else { return Ok(()) };
    // SAFETY: EXT4_IOC_RESIZE_FS reads one u64.
    unsafe { ioctl::with(root, RESIZE_FS, &mut blocks) }.doing(|| format!("grow ext4 on {device}"))
}

/// Needs a [`check`] first. It is not journalled: if it is interrupted, the filesystem needs [`Check::RepairAll`].
pub fn grow_unmounted(device: &BlockDevice) -> Result<()> {
    RESIZE.run(&[], device.path())?;
    device.flush()
}

#[derive(Clone, Copy)]
pub enum Check {
    /// Makes only the repairs that cannot lose data, and fails if others are needed.
    RepairSafely,
    RepairAll,
}

/// Replay the journal first: `e2fsck` empties it even if a write fails during its own replay.
pub fn check(device: &BlockDevice, check: Check) -> Result<()> {
    let answer = match check {
        Check::RepairSafely => "-p",
        Check::RepairAll => "-y",
    };
    // 1 and 2 both mean that it repaired something and succeeded.
    FSCK.run_with(b"", &[0, 1, 2], &["-f", answer], device.path())?;
    device.flush()
}
