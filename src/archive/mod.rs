//! Tar streams that end in a checksum, called the seal. `docs/export.md` gives the format.
//!
//! The `tar` crate encodes and decodes the header blocks. Its own reader is not used: it takes a cut between two
//! members for the end, reads holes as zeros, and splits extended attributes at any newline in them.

mod acl;
mod compression;
mod decode;
mod fault;
mod holes;
mod nesting;
mod pack;
mod pax;
mod reader;
mod sparse;
#[cfg(test)]
mod tests;
mod unpack;
mod writer;

use std::ops::Range;
use std::path::PathBuf;

pub use compression::decompress;
pub use fault::Fault;
pub use nesting::Nesting;
pub use pack::{pack, pack_image};
pub use reader::Reader;
use ring::digest::{Context, SHA256};
use rustix::fs::Dev;
pub use unpack::{Filler, TreeBuild, Zeros, unpack, unpack_image};
pub use writer::Writer;

use crate::host::tree::Attributes;

const BLOCK: usize = 512;
type Block = [u8; BLOCK];

/// Room for sixteen extended attributes of the largest size.
const MAX_EXTENSION_BYTES: u64 = 2 << 20;

/// Starts the comment that opens a stream of ours. GNU tar warns of any keyword that it does not know.
const LABEL: &str = "stowage ";
/// Starts the last block. It comes after tar's end mark, where no other reader looks.
const SEAL: &str = "stowage-sha256 ";

/// The writer keeps to the reader's limit, or it would seal an archive that cannot be imported.
fn check_extension_size(bytes: u64) -> Result<(), Fault> {
    let excess = Fault::Excess("a file has over 2 MiB of extended attributes and names");
    if bytes > MAX_EXTENSION_BYTES { Err(excess) } else { Ok(()) }
}

#[derive(Debug, PartialEq)]
pub struct Member {
    /// This comes straight from the stream, and must not be trusted.
    pub path: PathBuf,
    pub content: Content,
    pub attributes: Attributes,
}

#[derive(Debug, PartialEq)]
pub enum Content {
    Directory,
    /// The bytes of its extents follow in the stream.
    File(Layout),
    /// Another name for an earlier member.
    HardLink(PathBuf),
    Symlink(PathBuf),
    /// A device or a FIFO.
    Special(Dev),
}

/// Where a file has data. The extents are in order, and all but the last are a whole number of blocks long.
#[derive(Debug, PartialEq)]
pub struct Layout {
    pub length: u64,
    pub extents: Vec<Range<u64>>,
}

impl Layout {
    pub fn dense(length: u64) -> Self {
        Self { length, extents: (length > 0).then_some(0..length).into_iter().collect() }
    }

    fn stored_bytes(&self) -> u64 {
        self.extents.iter().map(|extent| extent.end - extent.start).sum()
    }
}

/// The length and the digest of a stream so far.
pub struct Checksum {
    pub bytes: u64,
    digest: Context,
}

impl Checksum {
    fn new() -> Self {
        Self { bytes: 0, digest: Context::new(&SHA256) }
    }

    fn add(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        self.digest.update(bytes);
    }

    pub fn sha256(&self) -> String {
        hex::encode(self.digest.clone().finish())
    }

    /// How far it is to the start of the next block.
    fn padding(&self) -> usize {
        (self.bytes.next_multiple_of(BLOCK as u64) - self.bytes) as usize
    }

    fn seal(&self) -> Vec<u8> {
        let mut block = format!("{SEAL}{}\n", self.sha256()).into_bytes();
        block.resize(BLOCK, 0);
        block
    }
}
