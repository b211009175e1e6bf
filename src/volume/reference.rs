//! The objects by which an orchestrator refers to a volume or a snapshot.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Referent {
    Volumes,
    Snapshots,
}

/// A PersistentVolume, a VolumeSnapshotContent or a Nomad volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reference {
    /// What it refers to, as it spells that.
    pub id: String,
    /// The claim, VolumeSnapshot or Nomad volume, as `namespace/name`. `None` if there is none, or none any more.
    pub known_as: Option<String>,
    /// For people, such as `claim shop/db`.
    pub holder: String,
    /// The command that deletes the holder.
    pub removal: String,
}

impl Reference {
    /// No backend has two ids that differ only in letter case.
    pub fn key(id: &str) -> String {
        id.trim().to_ascii_lowercase()
    }

    /// Whether a person means this one, by `namespace/name` or by the name alone.
    pub fn goes_by(&self, typed: &str) -> bool {
        self.known_as.as_deref().is_some_and(|it| it == typed || Self::short_name(it) == Some(typed))
    }

    pub fn short_name(known_as: &str) -> Option<&str> {
        Some(known_as.split_once('/')?.1)
    }
}
