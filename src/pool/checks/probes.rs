//! Probes for `stowage doctor`. They make no pool and repair nothing. Any of them may block for ever.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::host::mount::{Location, Mount, MountTable};

use crate::host::files::nameless_file;
use crate::host::{Context, block_device, files, loop_device};
use crate::pool::open::{FROZEN, RESCUED};
use crate::pool::scratch::key_of_scratch;
use crate::pool::store::image::image_path;
use crate::pool::{EntryKind, Key, OpenPool, Pool};
use crate::volume::{NodeLabel, Result};

/// Who owns a pool, according to its marker.
pub enum Ownership {
    Node(NodeLabel),
    Shared,
}

/// What the pool's filesystem does when root changes a file's owner.
pub enum Chown {
    Works,
    Refused { root_becomes: u32 },
    Ignored { owner: u32 },
}

pub struct LoopUse {
    pub name: String,
    pub image: PathBuf,
    /// An unpinned device is detached when its last user closes it.
    pub is_pinned: bool,
    pub is_mounted: bool,
}

impl Pool {
    /// `None` for a folder with no pool and no sign that it ever had one.
    pub fn ownership(&self) -> Result<Option<Ownership>> {
        Ok(self.marker_check.admit()?.map(|marker| marker.node.map_or(Ownership::Shared, Ownership::Node)))
    }

    /// Makes a file and gives it to another user.
    pub fn try_chown(&self) -> Result<Chown> {
        const USER: u32 = 1;
        let file = nameless_file(&self.as_it_is()?.folder)?;
        let owner = || file.metadata().map(|found| found.uid()).doing(|| "look at a file in the pool".into());
        let first = owner()?;
        Ok(match fchown(&file, Some(if first == USER { 0 } else { USER }), None) {
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => Chown::Refused { root_becomes: first },
            other => {
                other.doing(|| "change the owner of a file in the pool".into())?;
                if owner()? == first { Chown::Ignored { owner: first } } else { Chown::Works }
            }
        })
    }

    /// The volumes that are frozen for a copy, or were left so, each with the time since.
    pub fn frozen(&self) -> Result<Vec<(String, Duration)>> {
        let folder = self.path().join(FROZEN);
        let since = |name: &String| fs::metadata(folder.join(name)).and_then(|file| file.modified()).ok();
        let frozen =
            |name: &String| Some((self.id(&Key::of_volume(name)?), since(name)?.elapsed().unwrap_or_default()));
        Ok(files::names_in(&folder)?.iter().filter_map(frozen).collect())
    }

    /// The mounts of directory volumes that no longer exist.
    pub fn mounts_of_deleted_volumes(&self, table: &MountTable) -> Result<Vec<PathBuf>> {
        let pool = Location::of(self.as_it_is()?.folder.as_fd())?;
        let mut points = Vec::new();
        for mount in table.iter() {
            let Some(key) = pool.path_to(&mount.root).and_then(key_in) else { continue };
            if !files::exists(&self.path().join(key.path()))? {
                points.push(mount.point.clone());
            }
        }
        Ok(points)
    }

    /// The loop devices of the pool's images, whoever attached them.
    pub fn loop_devices(&self, table: &MountTable) -> Result<Vec<LoopUse>> {
        let status = |path: &Path| files::absent_as_none(fs::metadata(path)).doing(|| format!("look at {path:?}"));
        let pool = self.path().canonicalize().doing(|| "resolve the pool's path".into())?;
        let mounted: Vec<_> = table.iter().filter_map(Mount::base_device).collect();
        let mut devices = Vec::new();
        for name in block_device::names()? {
            let Some(path) = loop_device::backing_file(&name) else { continue };
            let Some(key) = path.parent().and_then(Path::file_name).and_then(key_named) else { continue };
            // The path is from the mount namespace that attached the device, so inodes are compared. A deleted image
            // can be recognised only by its path.
            let image = pool.join(image_path(&key));
            let file = status(&image)?;
            if file.is_none() && !path.starts_with(&pool) {
                continue;
            }
            let Some(backing) = loop_device::backing(&name)? else { continue };
            let is_own = match file {
                Some(file) => (file.dev(), file.ino()) == (backing.device, backing.inode),
                None => status(&pool)?.is_some_and(|folder| folder.dev() == backing.device),
            };
            if is_own {
                let is_mounted = mounted.contains(&name);
                devices.push(LoopUse { name, image, is_pinned: backing.is_pinned, is_mounted });
            }
        }
        Ok(devices)
    }

    pub(in crate::pool) fn as_it_is(&self) -> Result<OpenPool<'_>> {
        Ok(OpenPool { pool: self, folder: File::open(self.path()).doing(|| format!("open {:?}", self.path()))? })
    }
}

/// The volume that a path within the pool leads into.
fn key_in(path: &Path) -> Option<Key> {
    path.iter().nth(1).filter(|_| !path.starts_with(RESCUED)).and_then(key_named)
}

/// A folder that is being deleted has a suffix after its key.
fn key_named(folder: &OsStr) -> Option<Key> {
    key_of_scratch(folder.to_str()?).filter(|key| key.kind == EntryKind::Volumes)
}
