//! A repository in a folder, which is mostly a network filesystem's.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use rustic_core::Id;

use super::{Kind, Storage};
use crate::host::{self, Context, files};
use crate::volume::Result;

/// Files are written here first. Restic passes over this folder.
const DRAFTS: &str = "tmp";
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

pub struct Folder(pub PathBuf);

impl Folder {
    /// A repository that was copied may have lost its empty folders.
    fn make(&self, folder: &Path) -> host::Result<()> {
        let mut levels: Vec<_> = folder.ancestors().take_while(|level| *level != self.0).collect();
        levels.reverse();
        levels.into_iter().try_for_each(files::make_lasting_folder)
    }
}

impl Storage for Folder {
    /// The folder's parent must exist, which it does not if a mistyped or unmounted path leads to it.
    fn create(&self) -> Result<()> {
        files::make_lasting_folder(&self.0)?;
        let kinds = [Kind::Key, Kind::Lock, Kind::Snapshot, Kind::Index, Kind::Pack];
        Ok(kinds.into_iter().try_for_each(|kind| self.make(&self.0.join(kind.folder())))?)
    }

    fn list(&self, kind: Kind) -> Result<Vec<(Id, u32)>> {
        let (top, mut found) = (self.0.join(kind.folder()), Vec::new());
        let shards = || {
            Result::Ok(files::names_if_any(&top)?.iter().filter(|it| it.len() == 2).map(|it| top.join(it)).collect())
        };
        for folder in if kind == Kind::Pack { shards()? } else { vec![top.clone()] } {
            for name in files::names_if_any(&folder)? {
                let (Ok(id), path) = (name.parse(), folder.join(&name)) else { continue };
                let size = files::absent_as_none(path.metadata()).doing(|| format!("look at {path:?}"))?;
                found.extend(size.map(|it| (id, it.len().try_into().unwrap_or(u32::MAX))));
            }
        }
        Ok(found)
    }

    fn read(&self, kind: Kind, id: &Id, range: Option<Range<u32>>) -> Result<Option<Bytes>> {
        let path = self.0.join(kind.path(id));
        let read = || -> io::Result<_> {
            let Some(range) = range else { return fs::read(&path) };
            let (mut file, mut content) = (File::open(&path)?, Vec::with_capacity(range.len()));
            file.seek(SeekFrom::Start(range.start.into()))?;
            file.take(range.len() as u64).read_to_end(&mut content).map(|_| content)
        };
        Ok(files::absent_as_none(read()).doing(|| format!("read {path:?}"))?.map(Bytes::from))
    }

    fn write(&self, kind: Kind, id: &Id, content: Bytes) -> Result<()> {
        let (path, drafts) = (self.0.join(kind.path(id)), self.0.join(DRAFTS));
        path.parent().into_iter().chain([&*drafts]).try_for_each(|folder| self.make(folder))?;
        let draft = drafts.join(host::random_name()?);
        let written = files::write(&draft, &content).and_then(|()| files::rename(&draft, &path));
        written.inspect_err(|_| drop(fs::remove_file(&draft)))?;
        Ok(files::sync_parent(&path)?)
    }

    /// It is durable too, since an index must not come back once its packs have gone.
    fn remove(&self, kind: Kind, id: &Id) -> Result<()> {
        let path = self.0.join(kind.path(id));
        let removed = files::absent_as_none(fs::remove_file(&path)).doing(|| format!("remove {path:?}"))?;
        Ok(removed.map_or(Ok(()), |()| files::sync_parent(&path))?)
    }

    fn tidy(&self) -> Result<()> {
        Ok(files::remove_older_than(&self.0.join(DRAFTS), ABANDONED_AFTER)?)
    }
}
