//! ext4. The superblock's layout is at <https://docs.kernel.org/filesystems/ext4/super.html>.

use std::fs::File;
use std::ops::Range;

use rustix::ioctl::opcode;

use super::{Allocation, FormatOptions};
use crate::host::block_device::read_at;
use crate::host::tool::Tool;
use crate::host::{BlockDevice, Context, Result, ioctl};

const MKFS: Tool = Tool { name: "mkfs.ext4", package: "e2fsprogs" };
const FSCK: Tool = Tool { name: "e2fsck", package: "e2fsprogs" };
const RESIZE: Tool = Tool { name: "resize2fs", package: "e2fsprogs" };
pub(super) const TOOLS: &[Tool] = &[MKFS, FSCK, RESIZE];
const RESIZE_FS: u32 = opcode::write::<u64>(b'f', 16);

const SIGNATURE: u64 = 0xEF53;
const STATE_ERRORS: u64 = 2;
const FEATURE_64_BIT: u64 = 0x80;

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
const BLOCKS_HIGH: Field = 0x150..0x154;

struct Superblock([u8; 1024]);

impl Superblock {
    fn read(content: &File) -> Result<Self> {
        read_at(content, 1024).map(Self)
    }

    fn number(&self, field: Field) -> u64 {
        self.0[field].iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
    }

    fn block_bytes(&self) -> u64 {
        1024 << self.number(LOG_BLOCK_SIZE).min(6)
    }

    fn blocks(&self) -> u64 {
        let is_64_bit = self.number(INCOMPATIBLE_FEATURES) & FEATURE_64_BIT != 0;
        self.number(BLOCKS_LOW) | if is_64_bit { self.number(BLOCKS_HIGH) << 32 } else { 0 }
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

pub(super) fn is_on(content: &File) -> Result<bool> {
    let superblock = Superblock::read(content)?;
    // A blank disk decrypts to noise, which has the two bytes of the signature once in 65,536.
    Ok(superblock.number(MAGIC) == SIGNATURE && superblock.number(LOG_BLOCK_SIZE) <= 6)
}

/// Whether the kernel has met damage that no check has repaired since.
pub fn has_errors(device: &BlockDevice) -> Result<bool> {
    Ok(Superblock::read(device.file())?.number(STATE) & STATE_ERRORS != 0)
}

pub(super) fn format(device: &BlockDevice, allocation: Allocation, options: &FormatOptions) -> Result<()> {
    let extended = match allocation {
        Allocation::Sparse => "nodiscard,lazy_itable_init=1,lazy_journal_init=1",
        // The kernel zeroes lazy inode tables by punching holes.
        Allocation::Full => "nodiscard,lazy_itable_init=0,lazy_journal_init=1",
    };
    // A small volume would get 1 KiB blocks and dense inode tables, and keep them however far it grows.
    MKFS.run(
        &options.after(&["-q", "-F", "-m0", &format!("-E{extended}")], &["-T", "default", "-b", "4096"]),
        device.path(),
    )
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
    unsafe { ioctl::with(root, RESIZE_FS, &mut blocks) }.map(drop).doing(|| format!("grow ext4 on {device}"))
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

pub fn check(device: &BlockDevice, check: Check) -> Result<()> {
    let answer = match check {
        Check::RepairSafely => "-p",
        Check::RepairAll => "-y",
    };
    // 1 and 2 both mean that it repaired something and succeeded.
    FSCK.run_accepting(&[0, 1, 2], &["-f", answer], device.path())
}
