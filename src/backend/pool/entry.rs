//! The folder of one volume or snapshot.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use super::Key;
use super::record::{Kind, Record};
use crate::host::filesystem::FsType;
use crate::host::{self, Context, files, space, tree};
use crate::volume::{Chore, Error, Result, Size, VolumeId};

const CANNOT_PREALLOCATE: &str = "the pool's filesystem cannot reserve space, as it has no fallocate (NFS has it from \
                                  version 4.2); mount the pool with vers=4.2, or leave out preallocate";

#[derive(Clone)]
pub struct Entry {
    pub key: Key,
    pub id: String,
    pub folder: PathBuf,
    pub record: Record,
}

impl Entry {
    pub fn volume_id(&self) -> Result<VolumeId> {
        self.id.parse()
    }

    pub fn content(&self) -> PathBuf {
        self.folder.join(self.record.kind.content())
    }

    /// Fails if the data is missing or cut short. It is never made anew: an empty volume would hide the loss.
    pub fn check_content(&self) -> Result<()> {
        let name = self.record.kind.content();
        let problem = match (fs::symlink_metadata(self.content()), self.record.kind) {
            (Err(cause), _) => format!("its {name} cannot be read ({cause})"),
            (Ok(found), Kind::Directory) if found.is_dir() => return Ok(()),
            (Ok(found), Kind::Image)
                if found.is_file() && (found.len() >= self.record.size.0 || self.reaches_its_size()?) =>
            {
                return Ok(());
            }
            (Ok(found), Kind::Image) if found.is_file() => {
                format!("its image has {} of its {}", Size(found.len()), self.record.size)
            }
            (Ok(_), _) => format!("its {name} is the wrong kind of file"),
        };
        Err(Error::Damaged { id: self.id.clone(), problem, folder: self.folder.clone() })
    }

    /// For a moment after another node has extended the image, this one may have the old length cached.
    fn reaches_its_size(&self) -> Result<bool> {
        let length = || File::open(self.content()).and_then(|image| image.metadata()).map_or(0, |found| found.len());
        Ok(host::wait_briefly(|| Ok(length() >= self.record.size.0))?)
    }

    /// The record, with the filesystem that the image holds in place of the one that was asked for.
    pub fn record_as_found(&self) -> Result<Record> {
        let is_formatted = self.record.kind == Kind::Image && !self.is_due(Chore::Format)?;
        let found = if is_formatted { FsType::detect(&self.open_image()?)? } else { None };
        Ok(Record { filesystem: found.or(self.record.filesystem), ..self.record.clone() })
    }

    pub fn used(&self) -> Result<Size> {
        let path = self.content();
        Ok(Size(match self.record.kind {
            Kind::Directory => tree::used_bytes(files::open_folder(&path)?.as_fd())?,
            Kind::Image => fs::symlink_metadata(&path).doing(|| format!("measure {path:?}"))?.blocks() * 512,
        }))
    }

    pub fn open_image(&self) -> Result<File> {
        self.image(false)
    }

    pub fn create_image(&self) -> Result<File> {
        self.image(true)
    }

    fn image(&self, create: bool) -> Result<File> {
        let path = self.content();
        let mut options = File::options();
        options.read(true).write(true).create_new(create).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        Ok(options.open(&path).doing(|| format!("open {path:?}"))?)
    }

    /// Brings the image up to the record's size, durably. It never shrinks.
    pub fn extend(&self, image: &File) -> Result<()> {
        let Size(bytes) = self.record.size;
        let action = || format!("make the image of {} {} large", self.id, self.record.size);
        if self.record.preallocate && !space::allocate(image, 0..bytes).doing(action)? {
            return Err(Error::Unsupported(CANNOT_PREALLOCATE.into()));
        }
        let extend = || {
            if image.metadata()?.len() < bytes {
                image.set_len(bytes)?;
            }
            image.sync_all()
        };
        Ok(extend().doing(action)?)
    }

    pub fn is_due(&self, chore: Chore) -> Result<bool> {
        // A listing comes from a network filesystem's server. A cached "yes" could format what another node has filled.
        let reminder = self.reminder(chore);
        Ok(files::names_in(&self.folder)?.iter().any(|name| reminder.ends_with(name)))
    }

    pub fn set_due(&self, chore: Chore, due: bool) -> Result<()> {
        let reminder = self.reminder(chore);
        if due { files::write(&reminder, b"") } else { files::remove(&reminder) }?;
        Ok(files::sync(&self.folder)?)
    }

    fn reminder(&self, chore: Chore) -> PathBuf {
        self.folder.join(match chore {
            Chore::Format => "pending-format",
            Chore::Owner => "pending-owner",
            Chore::Repair => "pending-repair",
        })
    }
}
