//! A folder that was in the pool before stowage, used as a volume. Its id is `folder:<path within the pool>`.

use std::fs::File;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::claims::CLAIMS;
use super::locks::HELD;
use super::presence;
use crate::backend::pool::reserve::RESERVE;
use crate::backend::pool::{FOLDERS, Pool};
use crate::host::Context;
use crate::volume::{Access, Capability, Error, Form, Profile, Result, Volume, VolumeId};

const PREFIX: &str = "folder:";

pub struct Folder {
    id: VolumeId,
    pub path: PathBuf,
}

impl Folder {
    /// `None` for an id of another kind.
    pub fn from_id(id: &VolumeId) -> Option<Self> {
        let (prefix, path) = id.as_str().split_at_checked(PREFIX.len())?;
        prefix.eq_ignore_ascii_case(PREFIX).then(|| Self { id: id.clone(), path: path.trim().into() })
    }

    pub fn open(&self, pool: &Pool) -> Result<File> {
        let bad = |problem: &str| Err(Error::BadField { field: "volume_id", problem: problem.to_owned() });
        if self.path.as_os_str().is_empty() || !self.path.components().all(|part| matches!(part, Component::Normal(_)))
        {
            return bad("must name a folder by its path from the pool, with no . or .., as in folder:media/films");
        }
        // Some shared filesystems ignore letter case.
        let lower = self.path.to_string_lossy().to_lowercase();
        if FOLDERS.iter().chain(&[CLAIMS, HELD, RESERVE]).any(|own| Path::new(&lower).starts_with(own))
            || lower.starts_with(presence::PREFIX)
        {
            return bad("names one of stowage's own folders; move the data to a folder with another name");
        }
        let (flags, resolve) = (OFlags::DIRECTORY | OFlags::CLOEXEC, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
        match rustix::fs::openat2(
            pool.open_folder()?,
            &self.path,
            flags,
            Mode::empty(),
            resolve | ResolveFlags::NO_XDEV,
        ) {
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
        let profile = Profile { form: Some(Form::Directory), location, ..Profile::default() };
        Ok(Volume { profile, ..Volume::new(self.id.clone()) })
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
