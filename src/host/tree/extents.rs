//! Where a file's blocks lie on the disk. See <https://docs.kernel.org/filesystems/fiemap.html>.

use std::fs::File;
use std::io;

use linux_raw_sys::ioctl::{
    FIEMAP_EXTENT_LAST, FIEMAP_EXTENT_SHARED, FIEMAP_EXTENT_UNWRITTEN, FIEMAP_FLAG_SYNC, FS_IOC_FIEMAP,
};

use crate::host::{Context, Result, ioctl};

const BATCH: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Blocks {
    /// A hole, or space that is reserved and not written.
    Zeros,
    /// Blocks that no write changes in place. They lie at the file's offset plus `shift`.
    Shared {
        shift: u64,
    },
    Other,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Extent {
    logical: u64,
    physical: u64,
    length: u64,
    _reserved: [u64; 2],
    flags: u32,
    _padding: [u32; 3],
}

#[repr(C)]
struct Request {
    start: u64,
    length: u64,
    flags: u32,
    found: u32,
    room: u32,
    _reserved: u32,
    extents: [Extent; BATCH],
}

/// How much of a file lies in blocks that it shares with another.
pub fn shared_bytes(file: &File) -> Result<u64> {
    let (mut extents, mut offset, mut shared) = (Extents::of(file), 0, 0);
    while offset < u64::MAX {
        let (blocks, end) = extents.at(offset).doing(|| "read the file's map".to_owned())?;
        shared += if matches!(blocks, Blocks::Shared { .. }) { end - offset } else { 0 };
        offset = end;
    }
    Ok(shared)
}

/// Reads a file's map from start to end, a batch at a time.
pub struct Extents<'file> {
    file: &'file File,
    /// The nearest comes last.
    ahead: Vec<Extent>,
    is_exhausted: bool,
}

impl<'file> Extents<'file> {
    pub fn of(file: &'file File) -> Self {
        Self { file, ahead: Vec::new(), is_exhausted: false }
    }

    /// What lies at `offset`, and where that ends. Offsets must not go down from call to call.
    pub fn at(&mut self, offset: u64) -> io::Result<(Blocks, u64)> {
        while self.ahead.pop_if(|extent| extent.logical + extent.length <= offset).is_some() {}
        if self.ahead.is_empty() && !self.is_exhausted {
            self.read_from(offset)?;
        }
        let Some(extent) = self.ahead.last() else { return Ok((Blocks::Zeros, u64::MAX)) };
        if offset < extent.logical {
            return Ok((Blocks::Zeros, extent.logical));
        }
        let blocks = match extent.flags & !FIEMAP_EXTENT_LAST {
            FIEMAP_EXTENT_UNWRITTEN => Blocks::Zeros,
            FIEMAP_EXTENT_SHARED => Blocks::Shared { shift: extent.physical.wrapping_sub(extent.logical) },
            _ => Blocks::Other,
        };
        Ok((blocks, extent.logical + extent.length))
    }

    fn read_from(&mut self, start: u64) -> io::Result<()> {
        let mut request = Request {
            start,
            length: u64::MAX - start,
            // The map does not show a write that is still in the page cache.
            flags: FIEMAP_FLAG_SYNC,
            found: 0,
            room: BATCH as u32,
            _reserved: 0,
            extents: [Extent::default(); BATCH],
        };
        // SAFETY: FS_IOC_FIEMAP reads the header, and writes that and at most `room` extents.
        unsafe { ioctl::with(self.file, FS_IOC_FIEMAP, &mut request) }?;
        self.ahead.extend(request.extents[..request.found as usize].iter().rev());
        self.is_exhausted = self.ahead.is_empty();
        Ok(())
    }
}
