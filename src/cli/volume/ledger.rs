//! Which mounts `stowage volume mount` made. The mount table cannot tell them from an orchestrator's.
//!
//! `<socket>.mounts/` has a note for each. A note is written before mounting and removed after unmounting, so
//! `stowage volume unmount` can clean up after a killed command.

use std::fs::File;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::place::Folder;
use crate::host::{Context, files};
use crate::settings::Result;
use crate::volume::{VolumeId, digest};

#[derive(Clone, Serialize, Deserialize)]
pub struct Note {
    pub volume: VolumeId,
    /// What commands could call the volume at the time.
    #[serde(default)]
    pub names: Vec<String>,
    pub path: PathBuf,
    /// What was at the path before.
    pub folder: Option<Folder>,
    /// Something else had attached the disk to this node, and may count on it.
    pub stays_attached: bool,
    /// The driver was told that the attachment is by hand, and so knows if an orchestrator has taken it over.
    #[serde(default)]
    pub is_held: bool,
}

/// One command holds the ledger at a time, so that no disk is detached between another's attach and its mount.
pub struct Ledger {
    pub folder: PathBuf,
    _lock: File,
}

impl Ledger {
    pub fn open(socket: &Path) -> Result<Self> {
        let folder = socket.canonicalize().doing(|| format!("look for {socket:?}"))?.with_added_extension("mounts");
        files::make_private_folder(&folder)?;
        let lock = files::open_folder(&folder)?;
        if lock.try_lock().is_err() {
            eprintln!("stowage: waiting for another mount or unmount to finish");
            lock.lock().doing(|| format!("lock {folder:?}"))?;
        }
        Ok(Self { folder, _lock: lock })
    }

    pub fn at(&self, path: &Path) -> Result<Option<Note>> {
        read(&self.entry(path, "json"))
    }

    pub fn of(&self, volume: &VolumeId) -> Result<Vec<Note>> {
        self.find(|note| note.volume == *volume)
    }

    /// The volume that was mounted under this name or id, unless there were several.
    pub fn volume_named(&self, named: &str) -> Result<Option<VolumeId>> {
        let notes = self.find(|note| note.names.iter().any(|name| name == named) || note.volume.as_str() == named)?;
        let first = notes.first().map(|note| note.volume.clone());
        Ok(first.filter(|id| notes.iter().all(|note| note.volume == *id)))
    }

    /// Nested mounts come before the mounts that hold them.
    fn find(&self, is_wanted: impl Fn(&Note) -> bool) -> Result<Vec<Note>> {
        let mut notes = Vec::new();
        for name in files::names_in(&self.folder)?.iter().filter(|name| name.ends_with(".json")) {
            notes.extend(read(&self.folder.join(name))?.filter(&is_wanted));
        }
        notes.sort_by(|one, other| other.path.cmp(&one.path));
        Ok(notes)
    }

    pub fn add(&self, note: &Note) -> Result<()> {
        Ok(files::replace(&self.entry(&note.path, "json"), &serde_json::to_vec(note)?)?)
    }

    pub fn remove(&self, note: &Note) -> Result<()> {
        Ok(files::remove(&self.entry(&note.path, "json"))?)
    }

    pub fn staging(&self, note: &Note) -> PathBuf {
        self.entry(&note.path, "staging")
    }

    fn entry(&self, path: &Path, extension: &str) -> PathBuf {
        self.folder.join(digest(&path.to_string_lossy())).with_extension(extension)
    }
}

fn read(file: &Path) -> Result<Option<Note>> {
    let note = files::read(file)?.map(|text| serde_json::from_slice(&text)).transpose();
    Ok(note.map_err(|cause| format!("the note {file:?} is damaged ({cause}); remove it"))?)
}
