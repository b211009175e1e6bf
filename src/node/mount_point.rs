//! A path that the orchestrator wants a volume at.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};
use std::{fmt, io};

use crate::host::mount::{self, Mount};
use crate::host::{Context, files};
use crate::volume::{Error, Result, Sources, VolumeId};

const MAX_PATH_BYTES: usize = 4095;

/// Absolute, below the root, and free of `..`.
#[derive(Clone, PartialEq)]
pub struct MountPoint(PathBuf);

impl MountPoint {
    pub fn parse(field: &'static str, text: &str) -> Result<Self> {
        let path = Path::new(text);
        let problem = if text.is_empty() {
            return Err(Error::Missing(field));
        } else if text.len() > MAX_PATH_BYTES || text.contains('\0') {
            "is over-long or has a NUL in it; give a path that Linux accepts"
        } else if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
            "is relative or has .. in it; give a plain absolute path"
        } else if path.parent().is_none() {
            "is the root folder; give a folder of the volume's own"
        } else {
            return Ok(Self(path.components().collect()));
        };
        Err(Error::BadField { field, problem: problem.into() })
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// A staging path is always a folder, so a raw block volume is staged on a file inside it.
    pub(super) fn device_file(&self) -> Self {
        Self(self.0.join("device"))
    }

    pub(super) fn mount(&self) -> Result<Option<Mount>> {
        Ok(mount::at(&self.0)?)
    }

    /// The volume's mount at this staging or target path.
    pub(super) fn mount_of(&self, sources: &dyn Sources, id: &VolumeId) -> Result<Mount> {
        let found = self.mount()?.map_or_else(|| self.device_file().mount(), |mount| Ok(Some(mount)))?;
        let own = found.filter(|mount| sources.is_mount_of(id, mount));
        own.ok_or_else(|| Error::NotMountedAt { id: id.clone(), path: self.0.clone() })
    }

    /// Makes the folder, or the file, to mount on.
    pub(super) fn prepare(&self, as_file: bool) -> Result<Scaffold> {
        let action = || format!("create the mount point {self}");
        let problem = match files::absent_as_none(fs::symlink_metadata(&self.0)) {
            Ok(None) => return self.create(as_file).doing(action).map_err(Error::from),
            Ok(Some(found)) if (as_file && found.is_file()) || (!as_file && found.is_dir()) => {
                return Ok(Scaffold::default());
            }
            Ok(Some(found)) if found.is_symlink() => "it is a symlink; give the path that it leads to",
            Ok(Some(_)) if as_file => "block access needs a file there; remove what is there",
            Ok(Some(_)) => "it is not a folder; remove what is there",
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => "part of it is a file; give another path",
            Err(error) => return Ok(Err(error).doing(action)?),
        };
        Err(Error::BadMountPoint { path: self.0.clone(), problem })
    }

    fn create(&self, as_file: bool) -> io::Result<Scaffold> {
        let mut scaffold = Scaffold::default();
        let missing: Vec<_> = self.0.ancestors().take_while(|path| !path.exists()).collect();
        for path in missing.into_iter().rev() {
            let is_file = as_file && path == self.0;
            match if is_file { File::create_new(path).map(drop) } else { DirBuilder::new().mode(0o750).create(path) } {
                Ok(()) => scaffold.0.push(path.to_owned()),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error),
            }
        }
        Ok(scaffold)
    }
}

impl fmt::Display for MountPoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

/// What was made for a mount to stand on. Unless kept, it is taken away again, so a failed call leaves nothing.
#[derive(Default)]
#[must_use]
pub(super) struct Scaffold(Vec<PathBuf>);

impl Scaffold {
    pub fn keep(mut self) {
        self.0.clear();
    }
}

impl Drop for Scaffold {
    fn drop(&mut self) {
        for path in self.0.iter().rev() {
            let _ = remove_if_empty(path);
        }
    }
}

/// Says whether nothing is left at the path.
pub(super) fn remove_if_empty(path: &Path) -> Result<bool> {
    let remove = || match fs::symlink_metadata(path)? {
        found if found.is_dir() => fs::remove_dir(path).map(|()| true),
        found if found.is_file() && found.len() == 0 => fs::remove_file(path).map(|()| true),
        _ => Ok(false),
    };
    match remove() {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(false),
        other => Ok(other.doing(|| format!("remove {path:?}"))?),
    }
}
