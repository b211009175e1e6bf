//! `pool.json`, which tells a pool from the bare folder that an unmounted disk leaves.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use super::record::{self, FORMAT, Unreadable};
use super::root::{FOLDERS, LOCKS};
use super::witness::Witnesses;
use crate::host::space::Space;
use crate::host::{self, Context, files};
use crate::volume::{Error, NodeLabel, Result};

const MARKER: &str = "pool.json";

/// An operator makes this file to say that the folder is to be used as it now is.
const OVERRIDE: &str = "start-afresh";

#[derive(Serialize, Deserialize)]
struct Marker {
    format: u32,
    id: String,
    /// The node that the ids of the pool's volumes name.
    node: NodeLabel,
}

/// Checks before each use that the folder still holds the pool.
pub struct Gate {
    pub path: PathBuf,
    pub node: NodeLabel,
    witnesses: Witnesses,
    known_id: Mutex<Option<String>>,
}

impl Gate {
    pub fn new(path: PathBuf, node: NodeLabel, lasting_folder: Option<PathBuf>) -> Self {
        let witnesses = Witnesses { pool: path.clone(), lasting_folder };
        Self { path, node, witnesses, known_id: Mutex::default() }
    }

    /// The pool's id, if it has been opened since start.
    pub fn known_id(&self) -> Option<String> {
        self.known_id.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Opens the pool, or makes it where there has never been one. Its disk cannot be unmounted while the returned
    /// folder is open.
    pub fn open(&self) -> Result<File> {
        match self.open_known() {
            Ok(Some(folder)) => Ok(folder),
            Ok(None) => self.open_anew(),
            Err(error) => Err(error),
        }
        .map_err(|error| if let Error::Host(cause) = error { self.unusable(cause.to_string()) } else { error })
    }

    pub fn unusable(&self, problem: String) -> Error {
        Error::PoolUnusable { pool: self.path.clone(), problem }
    }

    fn open_known(&self) -> Result<Option<File>> {
        let Some(folder) = files::absent_as_none(File::open(&self.path)).doing(|| "open it".into())? else {
            return Ok(None);
        };
        // Unlike a read, this always goes to a network filesystem's server.
        Space::at(&self.path)?;
        Ok(self.read()?.is_some_and(|marker| Some(marker.id) == self.known_id()).then_some(folder))
    }

    fn open_anew(&self) -> Result<File> {
        let overridden = files::exists(&self.path.join(OVERRIDE))?;
        let found = self.read()?;
        if !overridden && self.is_displaced(found.as_ref())? {
            return Err(self.unusable(format!(
                "its {MARKER} is missing or another pool's, so its disk is probably not mounted; mount the disk, or, \
                 if that is gone for good, create an empty file named {OVERRIDE} in the folder"
            )));
        }
        fs::create_dir_all(&self.path).doing(|| "create it".into())?;
        let folder = File::open(&self.path).doing(|| "open it".into())?;
        let marker = self.claim()?;
        files::remove(&self.path.join(OVERRIDE))?;
        self.witnesses.record(&marker.id);
        *self.known_id.lock().unwrap_or_else(PoisonError::into_inner) = Some(marker.id);
        Ok(folder)
    }

    /// Whether some other pool than the one found, if any, belongs here.
    fn is_displaced(&self, found: Option<&Marker>) -> Result<bool> {
        let found = found.map(|marker| marker.id.as_str());
        if let Some(known) = self.known_id() {
            return Ok(Some(known.as_str()) != found);
        }
        Ok(self.witnesses.expect_another(found) || found.is_none() && self.has_content()?)
    }

    fn has_content(&self) -> Result<bool> {
        for shelf in [super::Shelf::Volumes, super::Shelf::Snapshots] {
            let folder = self.path.join(shelf.folder());
            if files::exists(&folder)? && !files::names_in(&folder)?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Lays out whatever is missing. The marker comes last, so a pool that has one is complete.
    fn claim(&self) -> Result<Marker> {
        let locks = self.path.join(LOCKS);
        let _open = File::options().append(true).create(true).open(&locks).doing(|| format!("create {locks:?}"))?;
        let turn = File::open(&self.path).doing(|| "open it".into())?;
        turn.lock().doing(|| "lock it".into())?;
        for name in FOLDERS {
            files::make_private_folder(&self.path.join(name))?;
        }
        let id = match self.read()? {
            Some(marker) if marker.node == self.node => return Ok(marker),
            Some(Marker { node, .. }) if self.has_content()? => {
                return Err(self.unusable(format!(
                    "its volumes name the node {node} and this is {}; start stowage with --node-id {node}",
                    self.node
                )));
            }
            Some(marker) => marker.id,
            None => host::random_name()?,
        };
        let marker = Marker { format: FORMAT, id, node: self.node.clone() };
        files::replace(&self.path.join(MARKER), &record::encode(&marker)?)?;
        files::sync_parent(&self.path)?;
        Ok(marker)
    }

    fn read(&self) -> Result<Option<Marker>> {
        let Some(json) = files::read(&self.path.join(MARKER))? else { return Ok(None) };
        record::decode(&json).map(Some).map_err(|problem| {
            self.unusable(match problem {
                Unreadable::Newer(format) => {
                    format!("it has the newer format {format} and this release reads up to {FORMAT}; upgrade stowage")
                }
                Unreadable::Malformed(cause) => format!(
                    "its {MARKER} is damaged ({cause}); delete that file and create an empty one named {OVERRIDE}, \
                     which keeps all volumes"
                ),
            })
        })
    }
}
