//! Reading an entry out of the pool, and building one from a stream.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::changes::{finish_volume, make_empty};
use super::copy::CACHE_TIME;
use super::entry::Entry;
use super::record::Kind;
use super::root::Root;
use super::wish::Wish;
use super::{Key, Pool, Shelf};
use crate::host::filesystem::FsType;
use crate::host::lock::Sharing;
use crate::host::tree::{self, Fingerprint};
use crate::host::{Context, files};
use crate::volume::{Chore, Disk, Error, Origin, Result, Size, Volume, VolumeId, VolumeSpec};

/// An entry's folder or image. It holds no lock, so it keeps no workload waiting, and its reader must look for changes.
pub struct Reading {
    pub content: File,
    pub size: Size,
    pub filesystem: Option<FsType>,
    /// Where an image was in use when it was opened.
    pub place_of_use: Option<String>,
    /// That of an image when it was opened.
    pub fingerprint: Option<Fingerprint>,
    path: PathBuf,
    origin: Origin,
}

impl Reading {
    /// A folder that was deleted before it was read looks like an empty one that stood still.
    pub fn check_still_there(&self) -> Result<()> {
        let look = || Ok::<_, std::io::Error>((files::absent_as_none(self.path.metadata())?, self.content.metadata()?));
        match look().doing(|| format!("look for {:?}", self.path))? {
            (Some(found), held) if found.ino() == held.ino() => Ok(()),
            _ => Err(self.origin.clone().missing()),
        }
    }
}

/// What a new volume is to be filled with.
#[derive(Clone, Copy, PartialEq)]
pub enum Filling {
    Files,
    Bytes,
}

/// A new volume that nobody else can see yet.
pub enum Draft {
    Directory(File),
    /// A blank image, for files.
    Disk(VolumeId, Box<dyn Disk>),
    /// A blank image, for bytes.
    Image(File),
}

impl Pool {
    pub async fn open_for_reading(&self, origin: Origin) -> Result<Reading> {
        self.read(move |root| root.open_for_reading(origin)).await
    }

    /// Returns once what another node has written so far shows on this one. This blocks.
    pub fn outwait_caches(&self) {
        if self.owner().is_none() {
            std::thread::sleep(CACHE_TIME);
        }
    }

    /// Makes a volume that appears whole or not at all. `fill` must make what it writes durable, and `confirm` has the
    /// last word.
    pub async fn import<T: Send + 'static>(
        &self,
        spec: VolumeSpec,
        filling: Filling,
        fill: impl FnOnce(Draft) -> Result<T> + Send + 'static,
        confirm: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<(Volume, T)> {
        let wish = Wish::parse(spec.usage.clone(), self)?;
        self.change(Key::new(Shelf::Volumes, &spec.name), move |root, key| {
            let _lock = root.lock(key, Sharing::Exclusive)?;
            if root.holds(key)? {
                return Err(Error::NameTaken { name: spec.name, difference: "source" });
            }
            let record = wish.record(&spec, None)?;
            root.admit(&record, &spec)?;
            let mut outcome = None;
            let fill = |draft: &Entry| fill(root.open_draft(draft, filling)?).map(|filled| outcome = Some(filled));
            let finish = |draft: &Entry| match (draft.record.kind, filling) {
                (Kind::Image, Filling::Files) => draft.extend(&draft.open_image()?),
                (Kind::Image, Filling::Bytes) => finish_volume(draft, tree::is_blank(&draft.open_image()?)?, &wish),
                (Kind::Directory, _) => finish_volume(draft, false, &wish),
            };
            let entry = root.add(key, record, fill, |draft| finish(draft).and_then(|()| confirm()))?;
            Ok((root.describe(&entry)?, outcome.ok_or(Error::Missing("content"))?))
        })
        .await
    }
}

impl Root<'_> {
    fn open_for_reading(&self, origin: Origin) -> Result<Reading> {
        let (entry, _lock) = self.locked(&origin)?;
        let (path, size, filesystem) = (entry.content(), entry.record.size, entry.record_as_found()?.filesystem);
        let (content, place_of_use, fingerprint) = match entry.record.kind {
            Kind::Directory => (files::open_folder(&path)?, None, None),
            Kind::Image if entry.is_due(Chore::Format)? || entry.is_due(Chore::Repair)? => {
                let reason = "a format or a resize of it was interrupted; mount it once, which finishes that".into();
                return Err(Error::Unsuitable { id: entry.volume_id()?, reason });
            }
            Kind::Image => {
                let place = if entry.key.shelf() == Shelf::Volumes { self.place_of_use(&entry.key)? } else { None };
                let image = entry.open_image()?;
                let fingerprint = tree::fingerprint_of_file(&image)?;
                (image, place, Some(fingerprint))
            }
        };
        Ok(Reading { content, size, filesystem, place_of_use, fingerprint, path, origin })
    }

    fn open_draft(&self, draft: &Entry, filling: Filling) -> Result<Draft> {
        make_empty(draft)?;
        if draft.record.kind == Kind::Directory {
            return Ok(Draft::Directory(files::open_folder(&draft.content())?));
        }
        let image = draft.open_image()?;
        draft.extend(&image)?;
        Ok(match filling {
            Filling::Files => Draft::Disk(draft.volume_id()?, Box::new(self.attach(draft.clone(), ())?)),
            Filling::Bytes => Draft::Image(image),
        })
    }
}
