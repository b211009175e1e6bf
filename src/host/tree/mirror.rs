//! A reflink copy that is made while its source is in use, and then brought up to date.
//!
//! Cloning a file blocks its writers for a time that grows with its extents. But a write to a shared block moves the
//! block, so comparing the two files' extent maps finds every change, and costs far less.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use linux_raw_sys::general::XFS_SUPER_MAGIC;
use linux_raw_sys::ioctl::FICLONERANGE;
use rustix::fs;

use super::extents::{Blocks, Extents};
use crate::host::{Context, Result, ioctl};

/// The source's writers wait for one step at most.
const EXTENTS_PER_STEP: usize = 128;

/// A multiple of every block size.
const PROBE_BYTES: u64 = 64 << 10;

pub struct Mirror<'file> {
    source: &'file File,
    copy: &'file File,
}

impl<'file> Mirror<'file> {
    /// `None` unless both files are on one XFS with reflinks. On btrfs, an address does not identify compressed data.
    pub fn new(source: &'file File, copy: &'file File) -> Option<Self> {
        let mirror = Self { source, copy };
        let is_on_xfs = fs::fstatfs(source).is_ok_and(|found| found.f_type as u32 == XFS_SUPER_MAGIC);
        (is_on_xfs && mirror.share(0..PROBE_BYTES).is_ok()).then_some(mirror)
    }

    /// Leaves the copy equal to the source, if nothing writes to that during the call. Does not sync.
    pub fn catch_up(&self) -> Result<()> {
        self.share_differences().doing(|| "share the file's blocks with its copy".to_owned())
    }

    fn share_differences(&self) -> io::Result<()> {
        let length = self.source.metadata()?.len();
        if self.copy.metadata()?.len() != length {
            self.copy.set_len(length)?;
        }
        let (mut source, mut copy) = (Extents::of(self.source), Extents::of(self.copy));
        let (mut offset, mut stale, mut extents) = (0, 0..0, 0);
        while offset < length {
            let ((wanted, wanted_end), (found, found_end)) = (source.at(offset)?, copy.at(offset)?);
            let end = wanted_end.min(found_end).min(length);
            let differs = wanted != found || wanted == Blocks::Other;
            if differs {
                stale = if stale.is_empty() { offset..end } else { stale.start..end };
                extents += 1;
            }
            // A step runs on across a hole in both files, but not across blocks that they share already.
            if extents == EXTENTS_PER_STEP || !differs && wanted != Blocks::Zeros {
                self.share(stale)?;
                (stale, extents) = (0..0, 0);
            }
            offset = end;
        }
        self.share(stale)
    }

    /// Where the source has a hole, the copy gets one.
    fn share(&self, range: Range<u64>) -> io::Result<()> {
        // To the kernel, a length of zero means the rest of the file.
        if range.is_empty() {
            return Ok(());
        }
        let mut request = libc::file_clone_range {
            src_fd: self.source.as_raw_fd().into(),
            src_offset: range.start,
            src_length: range.end - range.start,
            dest_offset: range.start,
        };
        // SAFETY: FICLONERANGE reads one `file_clone_range`.
        Ok(unsafe { ioctl::with(self.copy, FICLONERANGE, &mut request) }?)
    }
}
