//! A path that the orchestrator wants a volume at.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};
use std::{fmt, io};

use crate::host::mount::{self, Mount};
use crate::host::{Context, Namespace, files};
use crate::volume::{Error, NodeBackend, Result, VolumeId};

const MAX_PATH_BYTES: usize = 4095;

/// An absolute path other than `/`, without `..`. It is valid only in its namespace, so use it through [`Self::enter`].
#[derive(Clone)]
pub struct MountPoint {
    path: PathBuf,
    pub(super) namespace: Namespace,
}

impl MountPoint {
    pub(super) fn parse(field: &'static str, text: &str, namespace: &Namespace) -> Result<Self> {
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
            return Ok(Self { path: path.components().collect(), namespace: namespace.clone() });
        };
        Err(Error::BadField { field, problem: problem.into() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A staging path is always a folder, so a raw block volume is staged on a file inside it.
    pub(super) fn device_file(&self) -> Self {
        Self { path: self.path.join("device"), ..self.clone() }
    }

    /// The topmost mount here. This blocks.
    pub fn mount(&self) -> Result<Option<Mount>> {
        self.enter(mount::at)
    }

    pub(super) fn enter<T: Send, E: Into<Error>>(
        &self,
        work: impl FnOnce(&Path) -> std::result::Result<T, E> + Send,
    ) -> Result<T> {
        self.namespace.enter(|| work(&self.path).map_err(E::into))
    }

    pub(super) fn is_file(&self) -> Result<bool> {
        self.enter(|path| Result::Ok(path.is_file()))
    }

    pub(super) fn mount_of_either_form(&self) -> Result<Option<Mount>> {
        self.mount()?.map_or_else(|| self.device_file().mount(), |mount| Ok(Some(mount)))
    }

    /// The volume's mount at this staging or target path.
    pub(super) fn mount_of(&self, backend: &dyn NodeBackend, id: &VolumeId) -> Result<Mount> {
        let own = self.mount_of_either_form()?.filter(|mount| backend.is_mount_of(id, mount));
        own.ok_or_else(|| Error::NotMountedAt { id: id.clone(), path: self.path.clone() })
    }

    /// Makes the folder, or the file, to mount on.
    pub(super) fn prepare(&self, as_file: bool) -> Result<NewPaths> {
        self.enter(|_| self.prepare_here(as_file))
    }

    fn prepare_here(&self, as_file: bool) -> Result<NewPaths> {
        let action = || format!("create the mount point {self}");
        let problem = match files::absent_as_none(fs::symlink_metadata(&self.path)) {
            Ok(None) => return self.create(as_file).doing(action).map_err(Error::from),
            Ok(Some(found)) if (as_file && found.is_file()) || (!as_file && found.is_dir()) => {
                return Ok(NewPaths::default());
            }
            Ok(Some(found)) if found.is_symlink() => "it is a symlink; give the path that it leads to",
            Ok(Some(_)) if as_file => "block access needs a file there; remove what is there",
            Ok(Some(_)) => "it is not a folder; remove what is there",
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => "part of it is a file; give another path",
            Err(error) => return Ok(Err(error).doing(action)?),
        };
        Err(Error::BadMountPoint { path: self.path.clone(), problem })
    }

    fn create(&self, as_file: bool) -> io::Result<NewPaths> {
        let mut created = NewPaths::default();
        let missing: Vec<_> = self.path.ancestors().take_while(|path| !path.exists()).collect();
        for path in missing.into_iter().rev() {
            let is_file = as_file && path == self.path;
            match if is_file { File::create_new(path).map(drop) } else { DirBuilder::new().mode(0o750).create(path) } {
                Ok(()) => created.0.push(Self { path: path.to_owned(), ..self.clone() }),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error),
            }
        }
        Ok(created)
    }
}

impl fmt::Display for MountPoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.path)
    }
}

/// The folders and file made for a mount point. They are removed unless kept, so a failed call leaves nothing.
#[derive(Default)]
#[must_use]
pub(super) struct NewPaths(Vec<MountPoint>);

impl NewPaths {
    pub fn keep(mut self) {
        self.0.clear();
    }
}

impl Drop for NewPaths {
    fn drop(&mut self) {
        for point in self.0.iter().rev() {
            let _ = point.enter(remove_if_empty);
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
