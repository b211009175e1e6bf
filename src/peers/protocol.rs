//! The requests that peers send each other, each with its reply.
//!
//! A node answers from its own pool and never passes a request on. All requests are safe to repeat.
//!
//! They carry the model's own types, so the names of those types' fields are a wire format. Clusters upgrade one node
//! at a time: a field may be added, with a default, and none may be renamed. `tests/fixtures/peer-protocol-1.jsonl`
//! holds a sample of each.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Remarks;
use super::stream::{Offered, Pickup, Ticket};
use crate::pool::catalog::{self, Catalog, Overview, PoolRef, Rival};
use crate::pool::{Key, Pass, Standing};
use crate::requests::requests;
use crate::volume::{
    self, Absence, Expansion, JobInfo, JobKind, Listing, Move, MoveId, MoveStatus, MovedItem, NodeLabel, Page, Phase,
    Requirements, Size, SizeRange, Snapshot, SnapshotId, SnapshotSpec, Topology, Volume, VolumeId, VolumeSpec,
};

pub const VERSION: u32 = 1;

/// A list of 100,000 volumes fits.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

requests! {
    without_arguments {
        /// Asks only for the identity that every answer carries.
        Hello -> ();
        Holdings -> catalog::Holdings;
        Jobs -> Vec<JobInfo>;
        Outgoing -> Vec<MoveStatus>;
        Incoming -> Vec<Move>;
        Pools -> Vec<volume::PoolUsage>;
    }
    Survey { key: Key } -> PoolStatus;
    /// Records that `key` is to be made on `node`, unless a node other than `replacing` is on record. The reply is the
    /// node on record.
    Propose { key: Key, node: NodeLabel, replacing: Option<NodeLabel> } -> NodeLabel;
    /// Drops that record, and takes `key` out of the catalog of `node`.
    Withdraw { key: Key, node: NodeLabel } -> ();
    /// Records that `node` is gone for good, or drops that record. `number` orders such changes for one node.
    Forget {
        node: NodeLabel, undo: bool, #[serde(default, skip_serializing_if = "Option::is_none")] number: Option<u64>
    } -> ();
    ReleaseNode(NodeLabel, Absence) -> Vec<VolumeId>;
    /// Adds `key` to the catalog of `pool`, before it is made there. The reply lists other nodes' pools that have it.
    Announce { pool: PoolRef, key: Key } -> Vec<Rival>;
    SetCatalog(Catalog) -> ();
    DropCatalog { pool: PoolRef, only_if_empty: bool } -> ();
    /// Records that the operator has given up these earlier pools of the node.
    ReplacePools(BTreeSet<PoolRef>) -> ();
    Create(VolumeSpec) -> Volume;
    Delete(VolumeId) -> ();
    Get(VolumeId) -> Volume;
    List(Page) -> Listing<Volume>;
    Used(VolumeId) -> Option<Size>;
    /// Asks for [`validate`](volume::ControllerBackend::validate).
    Objection(VolumeId, Requirements) -> Option<String>;
    Capacity(Requirements, Option<Topology>) -> volume::Capacity;
    Expand(VolumeId, SizeRange) -> Expansion;
    Restore(VolumeId, SnapshotId) -> Volume;
    CancelJob(JobKind, String) -> ();
    CreateSnapshot(SnapshotSpec) -> Snapshot;
    DeleteSnapshot(SnapshotId) -> ();
    GetSnapshot(SnapshotId) -> Snapshot;
    ListSnapshots(Option<VolumeId>, Page) -> Listing<Snapshot>;

    // Only a node whose survey shows a `standing` knows the rest, or `Outgoing` and `Incoming`.
    Offer(Offered) -> Ticket;
    /// Like `Create`, with a source on another node.
    CreateFrom(VolumeSpec, Pickup) -> Volume;
    RecordClaim(VolumeId, String) -> ();
    SetEvacuating(bool) -> ();
    Weigh(Option<Vec<VolumeId>>) -> Vec<Result<MovedItem, String>>;
    BeginMove(Move) -> ();
    /// Takes or renews the lead, and lists the node's outgoing moves. `None` if another controller has it.
    TakeLead { controller: String, remarks: Remarks } -> Option<Vec<Move>>;
    GiveUpLead(String) -> ();
    AdvanceMove { id: MoveId, from: Phase, to: Phase, reason: Option<String> } -> Option<Move>;
    ReceiveMove(Move, Pickup) -> Pass;
    /// In place of that, for a move between the node's own pools.
    MoveWithin(Move) -> Pass;
    Arrive(Move) -> BTreeSet<Key>;
    Depart { id: MoveId, to: PoolRef, arrived: BTreeSet<Key> } -> ();
    DropIncoming { it: Move, is_over: bool } -> ();
    /// Records that a volume restored on the node `by` has taken this one's place.
    Supersede { id: VolumeId, by: NodeLabel } -> ();
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PoolStatus {
    pub has_it: bool,
    /// What it has is an old copy, which no longer holds the name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_superseded: bool,
    pub free: Size,
    /// `None` from a node that keeps no catalogs, and so knows none of the requests about them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overview: Option<Overview>,
    /// `None` from a node that cannot move volumes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub standing: Option<Standing>,
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;
    use serde_json::Value;

    use super::*;
    use crate::volume::Refusal;

    fn rewritten<T: Serialize + DeserializeOwned>(sample: &Value) -> Value {
        serde_json::to_value(T::deserialize(sample).unwrap()).unwrap()
    }

    #[test]
    fn messages_of_version_1_are_read_and_written_unchanged() {
        for line in include_str!("../../tests/fixtures/peer-protocol-1.jsonl").lines() {
            let (kind, sample): (String, Value) = serde_json::from_str(line).unwrap();
            let rewrite = match kind.as_str() {
                "request" => rewritten::<Message>,
                "standing" => rewritten::<PoolStatus>,
                "holdings" => rewritten::<catalog::Holdings>,
                "rivals" => rewritten::<Vec<Rival>>,
                "refusals" => rewritten::<Vec<Refusal>>,
                "volumes" => rewritten::<Listing<Volume>>,
                "snapshots" => rewritten::<Listing<Snapshot>>,
                "capacity" => rewritten::<volume::Capacity>,
                "expansion" => rewritten::<Expansion>,
                other => panic!("unknown kind {other}"),
            };
            assert_eq!(rewrite(&sample), sample);
        }
    }
}
