//! The path that a person names for a mount, as the command sees it.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::cli::{bad_arguments, refuse};
use crate::host::{Context, files, mount};
use crate::settings::Result;

/// The path as the mount table would spell it: absolute, with no `..` and no symlink. Its end need not exist.
pub fn resolve(typed: &str) -> Result<PathBuf> {
    match std::path::absolute(typed.trim()).and_then(|path| real(&path)) {
        Ok(path) if path.to_str().is_some() => Ok(path),
        Ok(path) => bad_arguments(format!("{path:?} is not UTF-8, which CSI requires; give another path")),
        Err(cause) => bad_arguments(format!("the path {typed:?} cannot be used: {cause}")),
    }
}

/// Any failure is treated as a missing last component, since a filesystem that has failed must still be unmounted.
fn real(path: &Path) -> io::Result<PathBuf> {
    fs::canonicalize(path).or_else(|cause| {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(cause)?;
        Ok(real(parent)?.join(name))
    })
}

pub fn is_mounted(path: &Path) -> Result<bool> {
    Ok(mount::at(path)?.is_some())
}

/// Whether there is nothing at the path that a mount would hide.
pub fn is_vacant(path: &Path) -> Result<bool> {
    let look = || match files::absent_as_none(fs::symlink_metadata(path))? {
        None => io::Result::Ok(true),
        Some(found) if found.is_dir() => Ok(fs::read_dir(path)?.next().is_none()),
        Some(found) => Ok(found.is_file() && found.len() == 0),
    };
    Ok(look().doing(|| format!("look at {path:?}"))?)
}

/// A shell whose working directory is there would write beneath a new mount, or keep an old one busy.
pub fn check_not_inside(path: &Path) -> Result<()> {
    if std::env::current_dir().is_ok_and(|current| current.starts_with(path)) {
        return refuse(format!("the current folder is within {path:?}; leave it first"));
    }
    Ok(())
}

/// The driver would detach such a mount, as it must for a pod that has ended. Here a program may still depend on it.
pub fn check_no_mount_inside(path: &Path) -> Result<()> {
    match mount::MountTable::own()?.iter().find(|mount| mount.point != path && mount.point.starts_with(path)) {
        Some(inner) if is_mounted(path)? => {
            refuse(format!("{:?} is mounted inside the volume; unmount that first", inner.point))
        }
        _ => Ok(()),
    }
}

/// A mount point that its user made. Unpublishing removes it, as CSI demands, so the command puts it back.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Folder {
    uid: u32,
    gid: u32,
    mode: u32,
}

impl Folder {
    pub fn at(path: &Path) -> Option<Self> {
        let found = fs::symlink_metadata(path).ok().filter(fs::Metadata::is_dir)?;
        Some(Self { uid: found.uid(), gid: found.gid(), mode: found.mode() })
    }

    pub fn restore(self, path: &Path) -> Result<()> {
        if files::exists(path)? {
            return Ok(());
        }
        files::make_private_folder(path)?;
        let folder = files::open_folder(path)?;
        let owned = std::os::unix::fs::fchown(&folder, Some(self.uid), Some(self.gid));
        let restored = owned.and_then(|()| folder.set_permissions(Permissions::from_mode(self.mode)));
        Ok(restored.doing(|| format!("give {path:?} its owner and mode back"))?)
    }
}
