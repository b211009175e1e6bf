//! How full a filesystem is.

use std::path::Path;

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
