//! Digests of contents, for filesystems on which a store into a mapped file may leave its times alone.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use linux_raw_sys::general::{BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, NFS_SUPER_MAGIC, XFS_SUPER_MAGIC};
use ring::digest::{Context, SHA256};

use super::contents::{BUFFER, Pieces, is_zero, read_padded};
use crate::host::Progress;

/// The smallest unit in which a file or an archive has holes.
const SECTOR: usize = 512;

/// Whether [`expose_mapped_writes`](super::expose_mapped_writes) is known to work here. It does not on
/// tmpfs, which writes nothing back, or on overlayfs, which maps another filesystem's pages. FUSE and SMB leave the
/// times to a server that has not yet seen the store.
pub fn times_show_mapped_writes(folder: impl AsFd) -> io::Result<bool> {
    let kind = rustix::fs::fstatfs(folder)?.f_type as u32;
    Ok([EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, NFS_SUPER_MAGIC].contains(&kind))
}

/// The digest of one file. It skips zeros, so it does not depend on where the holes are.
pub struct Digest(Context);

impl Digest {
    pub fn new(inode: u64) -> Self {
        let mut context = Context::new(&SHA256);
        context.update(&inode.to_le_bytes());
        Self(context)
    }

    /// Digests the first `length` bytes of `file`, which is `inode` or a copy of it. It stops if `progress` is
    /// cancelled, and adds nothing to it.
    pub fn of(file: &File, inode: u64, length: u64, progress: &Progress) -> io::Result<u64> {
        let (mut digest, mut pieces) = (Self::new(inode), Pieces::new(file, length));
        let mut buffer = vec![0; length.min(BUFFER as u64) as usize];
        while let Some((offset, size)) = pieces.advance()? {
            progress.advance(0)?;
            digest.add(offset, read_padded(file, offset, &mut buffer[..size])?);
        }
        Ok(digest.finish())
    }

    /// Takes the pieces in order, each from the start of a sector.
    pub fn add(&mut self, offset: u64, bytes: &[u8]) {
        for (offset, sector) in (offset..).step_by(SECTOR).zip(bytes.chunks(SECTOR)) {
            if !is_zero(sector) {
                self.0.update(&offset.to_le_bytes());
                self.0.update(sector);
            }
        }
    }

    pub fn finish(self) -> u64 {
        self.0.finish().as_ref().first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes))
    }
}
