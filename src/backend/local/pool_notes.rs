//! Notes outside the pool that it exists, so that a start without its disk is not taken for a first start.
//!
//! They are extended attributes. Where none can be kept, it is left to the node's peers to notice the loss.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::host::files;
use crate::host::mount::{self, Location};
use crate::host::xattr::{self, followed};
use crate::pool::EntryKind;
use crate::volume::digest;

/// This is set on the folder that the pool's disk covers, so it is visible only when the disk is not mounted.
const COVERED: &str = "trusted.stowage.covered-by-pool";

pub struct PoolNotes {
    pool: PathBuf,
    /// A container cannot reach the covered folder, but the one that holds its socket outlasts it.
    lasting_folder: Option<PathBuf>,
    /// Keeps an earlier look at the pool from being noted after a later one.
    noting: Mutex<()>,
}

impl PoolNotes {
    pub fn new(pool: PathBuf, lasting_folder: Option<PathBuf>) -> Self {
        Self { pool, lasting_folder: lasting_folder.as_deref().map(followed), noting: Mutex::default() }
    }

    pub fn record(&self, pool_id: &str) {
        // The operator has chosen the bare folder.
        for folder in self.uncovered_folders() {
            let _ = xattr::remove(&folder, COVERED);
        }
        if let Some(covered) = self.covered_folder() {
            let _ = xattr::set(&followed(&files::path_through(&covered)), COVERED, self.path_digest().as_bytes());
        }
        if let (Some(folder), Some(place)) = (&self.lasting_folder, self.place()) {
            let note = format!("{pool_id} {place}");
            let _ = xattr::set(folder, &self.note_name(), note.as_bytes());
        }
        self.note_data();
    }

    /// Notes whether the pool holds anything. Only then is it a loss to find its folder wiped.
    pub fn note_data(&self) {
        let Some(folder) = &self.lasting_folder else { return };
        let (_guard, name) = (self.noting.lock(), self.data_note_name());
        let _ = match (self.holds_data(), read(folder, &name).is_some()) {
            (Some(true), false) => xattr::set(folder, &name, b"yes"),
            (Some(false), true) => xattr::remove(folder, &name),
            _ => Ok(()),
        };
    }

    /// Whether a pool other than `found` was last seen here, and held data or lay on a disk that is not mounted now.
    pub fn expect_another(&self, found: Option<&str>) -> bool {
        let noted = |name: String| read(self.lasting_folder.as_ref()?, &name);
        let is_missed = |(pool_id, place): (&str, &str)| {
            // An empty pool, made while the right disk was missing, gives way to the one that has the volumes.
            let has_moved = self.place().is_some_and(|present| present != place) && self.holds_data() != Some(true);
            Some(pool_id) != found && (has_moved || noted(self.data_note_name()).is_some())
        };
        self.uncovered_folders().next().is_some()
            || noted(self.note_name()).is_some_and(|note| note.split_once(' ').is_some_and(is_missed))
    }

    fn holds_data(&self) -> Option<bool> {
        let has_entries = |kind: EntryKind| Some(fs::read_dir(self.pool.join(kind.folder())).ok()?.next().is_some());
        Some(has_entries(EntryKind::Volumes)? || has_entries(EntryKind::Snapshots)?)
    }

    fn uncovered_folders(&self) -> impl Iterator<Item = PathBuf> {
        self.pool.ancestors().map(followed).filter(|folder| read(folder, COVERED) == Some(self.path_digest()))
    }

    fn path_digest(&self) -> String {
        digest(&self.pool.to_string_lossy())
    }

    fn note_name(&self) -> String {
        format!("trusted.stowage.pool.{}", self.path_digest())
    }

    fn data_note_name(&self) -> String {
        format!("trusted.stowage.data.{}", self.path_digest())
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
        let covered = mount::open_covered(point)?;
        // A folder that is bound onto itself covers nothing.
        let identity = |it: fs::Metadata| (it.dev(), it.ino());
        (identity(covered.metadata().ok()?) != identity(fs::metadata(point).ok()?)).then_some(covered)
    }
}

fn read(folder: &Path, name: &str) -> Option<String> {
    String::from_utf8(xattr::get(folder, name).ok()??).ok()
}
