//! A copy of a volume that lies outside the cluster.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Claim, ContentSource, Format, NodeLabel, ORCHESTRATOR_PREFIX, Policy, Result, Size, SnapshotId, VolumeId,
    VolumeType, WriteFn,
};
use crate::host::Progress;
use crate::host::filesystem::FsType;

const ID_PREFIX: &str = "backup-";

/// The id that restic first knew it by, as 64 hexadecimal digits.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BackupId(pub String);

impl BackupId {
    /// To an orchestrator a backup is a snapshot, with an id of this form.
    pub fn in_snapshot_id(id: &str) -> Option<Self> {
        let digits = id.to_ascii_lowercase().strip_prefix(ID_PREFIX)?.to_owned();
        (digits.len() == 64 && digits.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(Self(digits))
    }

    pub fn in_origin(origin: Option<&ContentSource>) -> Option<Self> {
        Self::in_snapshot_id(origin?.id())
    }

    pub fn snapshot_id(&self) -> SnapshotId {
        SnapshotId::made(format!("{ID_PREFIX}{}", self.0))
    }

    /// Whether a person means this one. Like restic, it takes the start of an id.
    pub fn goes_by(&self, typed: &str) -> bool {
        let typed = typed.to_ascii_lowercase();
        let digits = typed.strip_prefix(ID_PREFIX).unwrap_or(&typed);
        digits.len() >= 8 && self.0.starts_with(digits)
    }
}

impl fmt::Display for BackupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.8}", self.0)
    }
}

/// The names of the fields are those of `--output json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Backup {
    pub id: BackupId,
    #[serde(flatten)]
    pub of: BackupSource,
    pub created: Timestamp,
    pub format: Format,
    pub filesystem: Option<FsType>,
    /// The volume was written to while it was read, so its files may be of different instants.
    pub torn: bool,
    /// The volume was encrypted, and this holds its files as the workload saw them.
    pub decrypted: bool,
    pub data_bytes: Size,
    /// What it added to the repository.
    pub uploaded_bytes: Size,
}

impl Backup {
    /// A clock was ahead when it was made. It counts for no schedule and no retention, which it would both mislead.
    pub fn is_postdated(&self) -> bool {
        self.created.duration_since(Timestamp::now()).as_secs() > 3600
    }

    pub fn is_ciphertext(&self) -> bool {
        self.of.encrypted && self.format == Format::Image
    }

    /// Whether a volume that is made from it is to be a raw device, unless the user says otherwise.
    pub fn is_raw(&self) -> bool {
        self.format == Format::Image && !self.of.encrypted
    }

    /// The latest backup has the greatest.
    pub fn recency(&self) -> (bool, Timestamp) {
        (!self.is_postdated(), self.created)
    }
}

/// The volume as it was when its backup was ordered.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BackupSource {
    /// The same for all backups of one volume, wherever it moves, and for none of an earlier or later one of its name.
    pub series: String,
    pub driver: String,
    pub volume: VolumeId,
    pub volume_name: String,
    /// Its Kubernetes claim or Nomad volume, as `namespace/name`.
    pub claim: Option<String>,
    pub node: Option<NodeLabel>,
    #[serde(rename = "type")]
    pub kind: VolumeType,
    pub size_bytes: Size,
    /// Its pool had encrypted it, so its image needs the key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub encrypted: bool,
    /// The name of a backup that someone asked for. One that the schedule made has none, and only such a one expires.
    pub name: Option<String>,
    /// When the schedule was to make the next.
    pub next_due: Option<Timestamp>,
}

impl BackupSource {
    /// What a person knows the volume by.
    pub fn label(&self) -> &str {
        self.claim.as_deref().unwrap_or(&self.volume_name)
    }

    /// By its name, its id, its claim, or the claim's name alone.
    pub fn goes_by(&self, typed: &str) -> bool {
        let claim = self.claim.iter().flat_map(|claim| [&**claim, claim.split_once('/').unwrap_or_default().1]);
        claim.chain([&*self.volume_name, self.volume.as_str()]).any(|name| name.trim() == typed)
    }
}

/// The rest of what it takes to make the volume and its claim again. It is stored for years, so a field may be added,
/// with a default, and none renamed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Recipe {
    /// The backend that the parameters are for.
    pub backend: String,
    pub parameters: BTreeMap<String, String>,
    pub claim: Option<Claim>,
}

impl Recipe {
    /// Another backend gets only those that mean the same on all.
    pub fn parameters_for(&self, backend: &str) -> BTreeMap<String, String> {
        let mut parameters = self.parameters.clone();
        if self.backend != backend {
            parameters.retain(|name, _| name.starts_with(ORCHESTRATOR_PREFIX));
            parameters.extend(Policy::as_given(&self.parameters.clone().into()).parameters());
        }
        parameters
    }
}

/// Lets a pool fill a volume from a backup.
pub trait Restorer: Send + Sync {
    /// This blocks, and so does the function that it returns.
    fn open(&self, id: &BackupId, progress: &Arc<Progress>) -> Result<(Backup, WriteFn)>;
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The checked-in repository has no claims. Released backups hold these, so they must never change.
    #[test]
    fn the_claims_of_format_1_are_read() {
        for objects in [json!({ "kubernetes": { "volume": {}, "claim": {} } }), json!({ "nomad": {} })] {
            let claim = json!({
                "known_as": "shop/data", "is_block": false, "filesystem": "xfs", "many_nodes": null,
                "parameters": { "uid": "7" }, "objects": objects,
            });
            let stored = json!({ "backend": "local", "parameters": { "type": "image" }, "claim": claim });

            assert_eq!(json!(serde_json::from_value::<Recipe>(stored.clone()).unwrap()), stored);
        }
    }
}
