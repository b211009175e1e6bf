//! Notes outside the pool that it exists, so that a start without its disk is not taken for a first start.
//!
//! They are extended attributes, and advisory: where none can be kept, only a running stowage notices the loss.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, XattrFlags};

use crate::host::mount::{self, Detached, Location};
use crate::volume::digest;

/// On the folder that the pool's disk covers, and so in sight only when the disk is not mounted.
const COVERED: &str = "trusted.stowage.covered-by-pool";

pub struct Witnesses {
    pub pool: PathBuf,
    /// A container cannot reach the covered folder, but the one that holds its socket outlasts it.
    pub lasting_folder: Option<PathBuf>,
}

impl Witnesses {
    pub fn record(&self, pool_id: &str) {
        // The operator has chosen the bare folder.
        for folder in self.uncovered_folders() {
            let _ = rustix::fs::removexattr(folder, COVERED);
        }
        if let Some(covered) = self.covered_folder() {
            let _ = rustix::fs::fsetxattr(covered, COVERED, self.path_digest().as_bytes(), XattrFlags::empty());
        }
        if let (Some(folder), Some(place)) = (&self.lasting_folder, self.place()) {
            let note = format!("{pool_id} {place}");
            let _ = rustix::fs::setxattr(folder, self.note_name(), note.as_bytes(), XattrFlags::empty());
        }
    }

    /// Whether a pool other than `found` was last seen here, on a disk that is not mounted now.
    pub fn expect_another(&self, found: Option<&str>) -> bool {
        let uncovered = self.uncovered_folders().next().is_some();
        let note = self.lasting_folder.as_ref().and_then(|folder| read(folder, &self.note_name()));
        let moved = note.as_ref().and_then(|note| note.split_once(' ')).is_some_and(|(pool_id, place)| {
            Some(pool_id) != found && self.place().is_some_and(|present| present != place)
        });
        uncovered || moved
    }

    fn uncovered_folders(&self) -> impl Iterator<Item = &Path> {
        self.pool.ancestors().filter(|folder| read(folder, COVERED) == Some(self.path_digest()))
    }

    fn path_digest(&self) -> String {
        digest(&self.pool.to_string_lossy())
    }

    fn note_name(&self) -> String {
        format!("trusted.stowage.pool.{}", self.path_digest())
    }

    /// Where the pool lies, or would lie, within its filesystem. That changes when its disk is unmounted, and unlike
    /// a device number it does not change with a reboot.
    fn place(&self) -> Option<String> {
        let (existing, folder) = self.pool.ancestors().find_map(|path| Some((path, File::open(path).ok()?)))?;
        let place = Location::of(folder.as_fd()).ok()?.path().join(self.pool.strip_prefix(existing).ok()?);
        Some(digest(&place.components().collect::<PathBuf>().to_string_lossy()))
    }

    fn covered_folder(&self) -> Option<impl AsFd> {
        let pool = fs::canonicalize(&self.pool).ok()?;
        let point = pool.ancestors().find(|path| matches!(mount::at(path), Ok(Some(_))))?;
        // A bind mount leaves out the mounts below its source.
        let parent = Detached::bind(File::open(point.parent()?).ok()?.as_fd()).ok()?.open_root().ok()?;
        rustix::fs::openat(parent, point.file_name()?, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).ok()
    }
}

fn read(folder: &Path, name: &str) -> Option<String> {
    let mut value = [0; 128];
    let length = rustix::fs::getxattr(folder, name, &mut value).ok()?;
    String::from_utf8(value[..length].to_vec()).ok()
}
