//! The requests that peers send each other.
//!
//! They carry the model's own types, so the names of those types' fields are a wire format. Clusters upgrade one node
//! at a time: a field may be added, with a default, and none may be renamed. `tests/fixtures/peer-protocol-1.jsonl`
//! holds a sample of each.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::backend::pool::Key;
use crate::backend::pool::catalog::{Catalog, Overview, PoolRef};
use crate::volume::{
    Absence, Error, ErrorKind, NodeLabel, Page, Size, SizeRange, SnapshotId, SnapshotSpec, Topology, Usage, VolumeId,
    VolumeSpec,
};

pub const VERSION: u32 = 1;

/// A list of 100,000 volumes fits.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// Each is answered from the asked node's own pool and is never passed on. All are safe to repeat.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Asks only for the identity that every answer carries.
    Hello,
    /// Answered with a [`Standing`].
    Survey {
        key: String,
    },
    /// Asks to record that `key` is to be made on `node`, unless a node other than `replacing` is on record. Answered
    /// with the node on record.
    Propose {
        key: String,
        node: NodeLabel,
        replacing: Option<NodeLabel>,
    },
    /// Asks to drop that record, and to take `key` out of the catalog of `node`.
    Withdraw {
        key: String,
        node: NodeLabel,
    },
    /// Asks to record that `node` is gone for good, or to drop that record.
    Forget {
        node: NodeLabel,
        undo: bool,
        /// Its place among the rulings on that node.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        number: Option<u64>,
    },
    ReleaseNode(NodeLabel, Absence),
    /// Asks to add `key` to the catalog of `pool`, before it is made there. Answered with the other nodes' pools whose
    /// catalogs have it, each as a [`Rival`](crate::backend::pool::catalog::Rival).
    Announce {
        pool: PoolRef,
        key: Key,
    },
    /// Answered with the node's [`Holdings`](crate::backend::pool::catalog::Holdings).
    Holdings,
    SetCatalog(Catalog),
    DropCatalog {
        pool: PoolRef,
        only_if_empty: bool,
    },
    /// Asks to record that the operator has given up these earlier pools of the node.
    ReplacePools(BTreeSet<PoolRef>),
    Create(VolumeSpec),
    Delete(VolumeId),
    Get(VolumeId),
    List(Page),
    Used(VolumeId),
    Objection(VolumeId, Usage),
    Capacity(Usage, Option<Topology>),
    Expand(VolumeId, SizeRange),
    CreateSnapshot(SnapshotSpec),
    DeleteSnapshot(SnapshotId),
    GetSnapshot(SnapshotId),
    ListSnapshots(Option<VolumeId>, Page),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Standing {
    pub has_it: bool,
    pub free: Size,
    /// `None` from a node that keeps no catalogs, and so knows none of the requests about them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overview: Option<Overview>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub kind: ErrorKind,
    pub message: String,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { kind: error.kind(), message: error.to_string() }
    }
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;
    use serde_json::Value;

    use super::*;
    use crate::backend::pool::catalog::{Holdings, Rival};
    use crate::volume::{Capacity, Expansion, Listing, Snapshot, Volume};

    fn rewritten<T: Serialize + DeserializeOwned>(sample: &Value) -> Value {
        serde_json::to_value(T::deserialize(sample).unwrap()).unwrap()
    }

    #[test]
    fn messages_of_version_1_are_read_and_written_unchanged() {
        for line in include_str!("../../../tests/fixtures/peer-protocol-1.jsonl").lines() {
            let (kind, sample): (String, Value) = serde_json::from_str(line).unwrap();
            let rewrite = match kind.as_str() {
                "request" => rewritten::<Request>,
                "standing" => rewritten::<Standing>,
                "holdings" => rewritten::<Holdings>,
                "rivals" => rewritten::<Vec<Rival>>,
                "refusals" => rewritten::<Vec<Refusal>>,
                "volumes" => rewritten::<Listing<Volume>>,
                "snapshots" => rewritten::<Listing<Snapshot>>,
                "capacity" => rewritten::<Capacity>,
                "expansion" => rewritten::<Expansion>,
                other => panic!("unknown kind {other}"),
            };
            assert_eq!(rewrite(&sample), sample);
        }
    }
}
