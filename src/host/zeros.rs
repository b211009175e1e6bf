//! Proving that a part of a block device holds only zeros.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use super::{BlockDevice, Context, Result, files};

/// Large enough to keep several requests in flight on a network disk.
const CHUNK_BYTES: usize = 4 << 20;
const PAGE_BYTES: usize = 4096;

/// Whether the ranges, which must be aligned to sectors, hold only zeros. Reads bypass the page cache, because it may
/// be stale and a whole disk would evict the workloads' pages.
pub fn cover(device: &BlockDevice, ranges: impl IntoIterator<Item = Range<u64>>) -> Result<bool> {
    let direct = File::options().read(true).custom_flags(libc::O_DIRECT).open(files::path_through(device.file()));
    let direct = direct.doing(|| format!("open {device}"))?;
    let (mut memory, zeros) = (vec![0u8; CHUNK_BYTES + PAGE_BYTES], vec![0u8; CHUNK_BYTES]);
    let aligned = memory.as_ptr().align_offset(PAGE_BYTES);
    for range in ranges {
        for offset in range.clone().step_by(CHUNK_BYTES) {
            let length = (range.end - offset).min(CHUNK_BYTES as u64) as usize;
            let chunk = &mut memory[aligned..aligned + length];
            direct.read_exact_at(chunk, offset).doing(|| format!("read {device} at byte {offset}"))?;
            if *chunk != zeros[..length] {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
