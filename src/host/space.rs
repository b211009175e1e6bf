//! How full a filesystem is, and setting space in it aside.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::{Context, Result};

#[derive(Clone, Copy)]
pub struct Usage {
    pub total: u64,
    pub used: u64,
    pub available: u64,
}

pub struct Space {
    pub bytes: Usage,
    pub inodes: Usage,
}

impl Space {
    pub fn at(path: &Path) -> Result<Self> {
        let stats = rustix::fs::statvfs(path).doing(|| format!("measure the filesystem at {path:?}"))?;
        let usage = |total: u64, free: u64, available: u64, unit: u64| Usage {
            total: total.saturating_mul(unit),
            used: total.saturating_sub(free).saturating_mul(unit),
            available: available.saturating_mul(unit),
        };
        Ok(Self {
            bytes: usage(stats.f_blocks, stats.f_bfree, stats.f_bavail, stats.f_frsize),
            inodes: usage(stats.f_files, stats.f_ffree, stats.f_favail, 1),
        })
    }
}

/// Gives a range of a file blocks wherever it has none. False if the filesystem cannot. The file may or may not grow to
/// the end of the range.
pub fn allocate(file: &File, range: Range<u64>) -> rustix::io::Result<bool> {
    // A failure should leave the length alone, but NFS takes no flag for that.
    for flags in [FallocateFlags::KEEP_SIZE, FallocateFlags::empty()] {
        match rustix::fs::fallocate(file, flags, range.start, range.end - range.start) {
            Err(Errno::OPNOTSUPP) => {}
            other => return other.map(|()| true),
        }
    }
    Ok(false)
}
