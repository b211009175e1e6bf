//! Where a node keeps its exports and its uplinks. Each has a record and one mount, and counts only while that is there.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::host::{Context, Namespace, files};
use crate::volume::{Result, VolumeId, digest};

const RECORD: &str = "record.json";
const MOUNT: &str = "mount";

/// Every method that returns a `Result` may block.
#[derive(Clone)]
pub struct Folder {
    pub namespace: Namespace,
    path: PathBuf,
}

impl Folder {
    /// Drivers that are run by hand may share `lasting_folder`.
    pub fn new(namespace: Namespace, lasting_folder: PathBuf, driver: &str) -> Self {
        Self { namespace, path: lasting_folder.join("nfs").join(driver) }
    }

    pub fn join(&self, name: &str) -> Self {
        Self { path: self.path.join(name), ..self.clone() }
    }

    pub fn of(&self, id: &VolumeId) -> Self {
        self.join(&digest(id.as_str()))
    }

    pub fn children(&self) -> Result<Vec<Self>> {
        Ok(self.namespace.enter(|| files::names_if_any(&self.path))?.iter().map(|name| self.join(name)).collect())
    }

    pub fn contains(&self, path: &Path) -> bool {
        // The mount table has a path without its symlinks.
        let tail: PathBuf = self.path.iter().skip(self.path.iter().count().saturating_sub(3)).collect();
        path.ancestors().any(|folder| folder.ends_with(&tail))
    }

    pub fn mount_point(&self) -> PathBuf {
        self.path.join(MOUNT)
    }

    /// `None` if it is missing or cannot be understood.
    pub fn read<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let text = self.namespace.enter(|| files::read(&self.path.join(RECORD)))?;
        Ok(text.and_then(|text| serde_json::from_slice(&text).ok()))
    }

    pub fn write(&self, record: &impl Serialize) -> Result<()> {
        let text = serde_json::to_vec(record)?;
        Ok(self.namespace.enter(|| {
            let mut missing: Vec<_> = self.path.ancestors().take_while(|path| !path.exists()).collect();
            missing.reverse();
            missing.into_iter().try_for_each(files::make_private_folder)?;
            files::replace(&self.path.join(RECORD), &text)
        })?)
    }

    /// Never descends, so it cannot delete the files of a volume that is still mounted.
    pub fn remove(&self) -> Result<()> {
        let remove = || {
            let mut names = files::names_if_any(&self.path)?;
            names.sort_by_key(|name| name != MOUNT);
            for path in names.iter().map(|name| self.path.join(name)).chain([self.path.clone()]) {
                let removed = if path.is_dir() { fs::remove_dir(&path) } else { fs::remove_file(&path) };
                files::absent_as_none(removed).doing(|| format!("remove {path:?}"))?;
            }
            Result::Ok(())
        };
        self.namespace.enter(remove)
    }
}
