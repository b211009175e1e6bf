//! A copy or a delete that may outlast the call that began it.

use std::fmt;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::NodeLabel;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobKind {
    /// Fills a new volume from a snapshot or another volume.
    Volume,
    Snapshot,
    /// Puts a volume back to one of its snapshots.
    Restore,
    /// Stores a backup. Its subject is the volume's id, unless an orchestrator asked for it as a snapshot.
    Backup,
    /// Frees the space of something that is deleted already.
    Delete,
    /// One that only a later release knows.
    #[serde(other)]
    Unknown,
}

/// The names of the fields are those of `--output json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobInfo {
    pub kind: JobKind,
    /// The name of what is being made, or the id of what is being restored or deleted.
    pub subject: String,
    pub node: NodeLabel,
    /// Files for a delete, and otherwise bytes.
    pub done: u64,
    /// Zero when it is not known.
    pub total: u64,
}

impl fmt::Display for JobInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [done, total] = [self.done, self.total.max(self.done)].map(|bytes| ByteSize(bytes).display().iec());
        match (self.kind, self.total) {
            (JobKind::Delete, _) => write!(f, "{} files removed", self.done),
            (_, 0) => write!(f, "{done} copied"),
            _ => write!(f, "{done} of {total} copied"),
        }?;
        write!(f, " on node {}", self.node)
    }
}
