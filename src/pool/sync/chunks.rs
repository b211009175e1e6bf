//! The unit in which data is compared and sent.

use std::ops::Range;

use twox_hash::XxHash3_128;

use crate::host::tree::contents::is_zero;

/// A smaller chunk would need more digests, and a larger one would send more for each page that a database changes.
pub const CHUNK: usize = 16 << 10;
/// The data of one batch. The sender holds two batches.
pub const BATCH_BYTES: usize = 2 << 20;
/// The receiver holds the files of two batches open.
pub const BATCH_STEPS: usize = 256;

pub type Digest = [u8; 16];

/// Stands for a chunk of zeros, which is never sent.
pub const ZEROS: Digest = [0; 16];

/// It guards against accidents. A workload that crafts a collision spoils only its own file.
pub fn digest(chunk: &[u8]) -> Digest {
    if chunk.chunks(4096).all(is_zero) { ZEROS } else { XxHash3_128::oneshot(chunk).max(1).to_be_bytes() }
}

/// The chunks of a span of this length.
pub fn split(length: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(CHUNK).map(move |start| start..length.min(start + CHUNK))
}
