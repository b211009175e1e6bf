//! What the driver asks of its worker, as lines of JSON. Both are the same program, so this may change freely.
//!
//! A request that takes a file comes after that file, on a socket of its own. Any failure ends the worker.

use std::path::PathBuf;
use std::time::SystemTime;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Location;
use super::opening::Unlocked;
use crate::host::tree::Neighbours;
use crate::requests::requests;
use crate::volume::{Backup, BackupId, Format, Recipe, Refusal, Size};

requests! {
    without_arguments {
        List -> BackupList;
        Prepare -> ();
        Prune -> Size;
    }
    /// Comes first. Takes the cache's folder, if it has one. The reply has the repository's id, if there is one.
    Open { location: Location, password_file: PathBuf, may_create: bool, has_cache: bool, unlocked: Option<Unlocked> }
        -> Option<(String, Unlocked)>;
    Describe(BackupId) -> Backup;
    ReadRecipe(BackupId) -> Recipe;
    ListFiles { id: BackupId, path: String } -> Vec<FileInfo>;
    /// Takes the file to write to.
    Dump { id: BackupId, path: String } -> ();
    /// Takes the folder or the image to fill.
    Restore { id: BackupId, neighbours: Neighbours } -> ();
    /// Begins a backup. The reply is the time of the volume's last scheduled one.
    Begin { series: String } -> Option<Timestamp>;
    /// Takes the data, if there is a format.
    Pass { format: Option<Format>, instant: SystemTime, recipe: Box<Recipe> } -> ();
    /// The reply has the id and the sizes filled in.
    Commit(Box<Backup>) -> Backup;
    Delete(Vec<BackupId>) -> ();
    Check(Depth) -> usize;
}

#[derive(Serialize, Deserialize)]
pub enum Line {
    Progress { done: u64, total: u64 },
    Outcome(Result<Box<RawValue>, Refusal>),
}

#[derive(Default, Serialize, Deserialize)]
pub struct BackupList {
    /// Oldest first.
    pub backups: Vec<Backup>,
    /// The snapshots that cannot be read.
    pub damaged: Vec<BackupId>,
}

/// How much of the data a check reads.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Depth {
    Structure,
    Part { number: u32, of: u32 },
    AllData,
}

/// The names of the fields are those of `--output json`.
#[derive(Debug, Serialize, Deserialize)]
pub struct FileInfo {
    /// With escapes, such as `\xff` for a byte that is not UTF-8.
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub mode: String,
    pub uid: u32,
    pub gid: u32,
    pub size_bytes: Size,
    pub modified: Timestamp,
}
