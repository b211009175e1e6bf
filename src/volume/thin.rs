//! A disk that takes its space from a pool as it is written, so that a write can fail for lack of room.

use std::ops::Range;

use super::Result;

/// `purpose` completes the error message "needs ... to <purpose>".
pub trait ThinDisk {
    /// Fails unless writes of this many bytes, anywhere on the disk, would find room.
    fn ensure_room(&self, bytes: u64, purpose: &'static str) -> Result<()>;

    /// Reserves room for these ranges, so that no other volume takes it. Where the pool's filesystem cannot reserve
    /// room, this only checks for it.
    fn allocate(&self, ranges: &[Range<u64>], purpose: &'static str) -> Result<()>;

    /// Gives back what was allocated and not written. Nothing may be writing to the disk.
    fn release_unwritten(&self) -> Result<()>;
}
