//! Pools that are full or whose filesystem lacks something, and nodes with several.

mod deleting;
mod extra;
mod full;
mod groups;
mod preallocation;
mod repair;

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::FallocateFlags;

use crate::harness::*;

/// Takes every byte that root can get, in the file `filler`.
pub fn take_all_bytes(filler: &Path) -> Result<()> {
    let file = match File::options().create(true).append(true).open(filler) {
        Err(error) if error.kind() == io::ErrorKind::StorageFull => return Ok(()),
        other => other?,
    };
    // Blocks that were freed a moment ago come back with a sync.
    for _ in 0..2 {
        for step in [16 << 20, 1 << 20, 64 << 10, 4 << 10] {
            while rustix::fs::fallocate(&file, FallocateFlags::empty(), file.metadata()?.len(), step).is_ok() {}
        }
        rustix::fs::syncfs(&file)?;
    }
    Ok(())
}

/// Numbered pieces of data in a published volume: files, or blocks of a device.
struct Pieces<'a>(&'a Path);

impl Pieces<'_> {
    fn content(index: u64) -> Vec<u8> {
        format!("piece {index:9}\n").repeat(256).into_bytes()
    }

    /// Clear of the payload, and of each other.
    fn offset(index: u64) -> u64 {
        (1 << 20) + index * 8192
    }

    fn write(&self, index: u64) -> io::Result<()> {
        if !self.0.is_dir() {
            let device = File::options().write(true).open(self.0)?;
            return device.write_all_at(&Self::content(index), Self::offset(index)).and_then(|()| device.sync_all());
        }
        let mut file = File::create(self.0.join(index.to_string()))?;
        file.write_all(&Self::content(index))?;
        file.sync_all()?;
        File::open(self.0)?.sync_all()
    }

    /// Those that were acknowledged.
    fn try_write(&self, indices: std::ops::Range<u64>) -> Vec<u64> {
        indices.filter(|index| self.write(*index).is_ok()).collect()
    }

    fn expect(&self, indices: &[u64]) -> Result<()> {
        let is_whole = |index: u64| {
            let (path, offset) = if self.0.is_dir() {
                (self.0.join(index.to_string()), 0)
            } else {
                (self.0.into(), Self::offset(index))
            };
            let mut found = vec![0; 4096];
            File::open(path).and_then(|file| file.read_exact_at(&mut found, offset)).is_ok()
                && found == Self::content(index)
        };
        let lost = indices.iter().filter(|index| !is_whole(**index)).count();
        ensure!(lost == 0, "{:?} has lost {lost} of {} pieces that were fsynced", self.0, indices.len());
        Ok(())
    }
}
