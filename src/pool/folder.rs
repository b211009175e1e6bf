//! A folder that was in a shared pool before stowage, used as a volume. Its id is `folder:<path within the pool>`.

use std::fs::File;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::open::FOLDERS;
use super::reserve::RESERVE;
use super::{Key, Pool};
use crate::host::Context;
use crate::host::mount::Mount;
use crate::volume::{Access, Capability, Description, Error, Result, Volume, VolumeId, VolumeType};

const PREFIX: &str = "folder:";

pub struct Folder {
    id: VolumeId,
    pub path: PathBuf,
}

impl Pool {
    /// `None` for an id of another kind, and in a local pool.
    pub(super) fn folder(&self, id: &VolumeId) -> Option<Folder> {
        Folder::from_id(id).filter(|_| self.owner().is_none())
    }

    pub(super) fn refuse_folder(&self, id: &VolumeId) -> Result<()> {
        let fix = "to size or copy it, move its files into a volume";
        let refusal =
            |_| Err(Error::Unsupported(format!("{id} is an existing folder, which stowage only mounts; {fix}")));
        self.folder(id).map_or(Ok(()), refusal)
    }
}

impl Folder {
    /// `None` for an id of another kind.
    pub fn from_id(id: &VolumeId) -> Option<Self> {
        let (prefix, path) = id.as_str().split_at_checked(PREFIX.len())?;
        prefix.eq_ignore_ascii_case(PREFIX).then(|| Self { id: id.clone(), path: path.trim().into() })
    }

    pub fn is_shown_by(&self, mount: &Mount) -> bool {
        // A user's folder may have the same name as the one that holds a directory volume's data.
        let above = mount.root.path().parent().and_then(Path::file_name);
        let is_volume = above.and_then(|name| Key::of_volume(name.to_str()?)).is_some();
        self.path.file_name().is_some() && mount.root.path().ends_with(&self.path) && !is_volume
    }

    pub fn open(&self, pool: &Pool) -> Result<File> {
        let bad = |problem: &str| Err(Error::BadField { field: "volume_id", problem: problem.to_owned() });
        if self.path.as_os_str().is_empty() || !self.path.components().all(|part| matches!(part, Component::Normal(_)))
        {
            return bad("must name a folder by its path from the pool, with no . or .., as in folder:media/films");
        }
        // Some shared filesystems ignore letter case.
        let lower = self.path.to_string_lossy().to_lowercase();
        let top = lower.split('/').next().unwrap_or_default();
        if FOLDERS.contains(&top) || top == RESERVE || pool.scope().keeps_files_in(top) {
            return bad("names one of stowage's own folders; move the data to a folder with another name");
        }
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        match rustix::fs::openat2(pool.open_folder()?, &self.path, flags, Mode::empty(), resolve) {
            Err(Errno::NOENT | Errno::NOTDIR) => Err(Error::NoVolume(self.id.clone())),
            Err(Errno::LOOP | Errno::XDEV) => {
                bad("leads through a symlink or into another mount; name the real folder")
            }
            other => Ok(other.doing(|| format!("open {:?} in the pool", self.path))?.into()),
        }
    }

    pub fn describe(&self, pool: &Pool) -> Result<Volume> {
        self.open(pool)?;
        let location = Some(pool.path().join(&self.path).display().to_string());
        let description = Description { kind: Some(VolumeType::Directory), location, ..Description::default() };
        Ok(Volume { description, ..Volume::new(self.id.clone()) })
    }

    pub fn check(&self, capability: &Capability) -> Result<()> {
        match &capability.access {
            Access::Mount { flags, .. } => Ok(flags.check_known()?),
            Access::Block => {
                Err(Error::Unsuitable { id: self.id.clone(), reason: "a folder has no block device".into() })
            }
        }
    }
}
