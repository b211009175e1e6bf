//! A disk that takes its space from a pool as it is written, so that a write can fail for lack of room.

use std::ops::Range;

use super::Result;

/// `purpose` completes "needs room to ..." in an error.
pub trait ThinDisk {
    /// Fails unless writes of this many bytes, anywhere on the disk, would find room.
    fn ensure_room(&self, bytes: u64, purpose: &'static str) -> Result<()>;

    /// Takes the room for writes to these bytes now, so that no other volume can. Where the pool's filesystem cannot
    /// promise that, it is only checked for.
    fn allocate(&self, ranges: &[Range<u64>], purpose: &'static str) -> Result<()>;

    /// Gives back what was allocated and not written. Nothing may be writing to the disk.
    fn release_unwritten(&self) -> Result<()>;
}
