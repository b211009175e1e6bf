//! XFS. The ioctls are those of ioctl_xfs_fsgeometry(2) and xfs_growfs(8).

use std::fs::File;

use rustix::ioctl::opcode;

use super::FormatOptions;
use crate::host::{BlockDevice, Context, Result, Tool, ioctl, read_at};

const MKFS: Tool = Tool { name: "mkfs.xfs", package: "xfsprogs" };
pub(super) const TOOLS: &[Tool] = &[MKFS];
const GET_GEOMETRY: u32 = opcode::read::<Geometry>(b'X', 100);
const GROW_DATA: u32 = opcode::write::<Growth>(b'X', 110);
const GET_RESERVE: u32 = opcode::read::<[u64; 2]>(b'X', 115);

const ALWAYS: [&str; 3] = ["-q", "-f", "-K"];

/// What newer versions of mkfs.xfs turn on unasked and Linux 5.12 cannot mount, each with the flag that it belongs to.
const NEWER_FEATURES: [(&str, &str); 4] = [("-i", "nrext64"), ("-i", "exchange"), ("-n", "parent"), ("-m", "metadir")];

/// XFS adds no allocation group smaller than this.
const SMALLEST_GROUP_BLOCKS: u64 = 64;

#[derive(Default)]
#[repr(C)]
struct Geometry {
    block_bytes: u32,
    _layout: [u32; 6],
    inode_percent: u32,
    data_blocks: u64,
    _rest: [u64; 9],
}

#[repr(C)]
struct Growth {
    data_blocks: u64,
    inode_percent: u32,
}

pub(super) fn is_on(content: &File) -> Result<bool> {
    const MKFS_IN_PROGRESS: u64 = 126;
    Ok(&read_at(content, 0)? == b"XFSB" && read_at(content, MKFS_IN_PROGRESS)? == [0])
}

pub(super) fn log_bytes(device: &BlockDevice) -> Result<u64> {
    const BLOCK_BYTES: u64 = 4;
    const LOG_BLOCKS: u64 = 96;
    let number = |offset| read_at(device.file(), offset).map(|bytes| u64::from(u32::from_be_bytes(bytes)));
    Ok(number(BLOCK_BYTES)? * number(LOG_BLOCKS)?)
}

pub(super) fn format(device: &BlockDevice, options: &FormatOptions) -> Result<()> {
    // mkfs.xfs refuses a setting that it does not know or is given twice, so a dry run shows which to turn off.
    let plan = MKFS.ask(&options.after(&["-N", "-f"], &["-N", "-f"]), device.path())?;
    let is_planned = |feature: &str| plan.split([' ', ',', '\n']).any(|word| word.strip_suffix("=1") == Some(feature));
    let unwanted = NEWER_FEATURES.iter().filter(|(flag, feature)| is_planned(feature) && !options.sets(flag, feature));
    let turned_off: Vec<_> = unwanted.map(|(flag, feature)| format!("{flag}{feature}=0")).collect();
    let defaults: Vec<_> = ALWAYS.into_iter().chain(turned_off.iter().map(String::as_str)).collect();
    MKFS.run(&options.after(&defaults, &ALWAYS), device.path())
}

/// XFS gives up its reserve of blocks while it is frozen.
pub(super) fn has_reserve(root: &File) -> Result<bool> {
    let mut total_and_available = [0u64; 2];
    // SAFETY: the request writes two u64.
    unsafe { ioctl::with(root, GET_RESERVE, &mut total_and_available) }.doing(|| "ask xfs for its reserve".into())?;
    Ok(total_and_available[0] > 0)
}

pub(super) fn grow(root: &File, device: &BlockDevice) -> Result<()> {
    let action = || format!("grow xfs on {device}");
    let mut geometry = Geometry::default();
    // SAFETY: the request's number holds the size of `Geometry`, so the kernel writes that much or refuses.
    unsafe { ioctl::with(root, GET_GEOMETRY, &mut geometry) }.doing(action)?;
    let data_blocks = device.size()? / u64::from(geometry.block_bytes.max(1));
    if data_blocks < geometry.data_blocks + SMALLEST_GROUP_BLOCKS {
        return Ok(());
    }
    let mut growth = Growth { data_blocks, inode_percent: geometry.inode_percent };
    // SAFETY: the request reads one `Growth`.
    unsafe { ioctl::with(root, GROW_DATA, &mut growth) }.doing(action)
}
