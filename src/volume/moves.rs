//! Taking local volumes to another node or pool.

use std::collections::BTreeSet;
use std::fmt;
use std::time::SystemTime;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Error, NodeLabel, PartialList, PoolName, Result, Size, VolumeId};

#[async_trait]
pub trait Moves: Send + Sync {
    /// Changes nothing. Moves that are running already are part of the plan.
    async fn plan(&self, order: &Order) -> Result<Plan>;

    /// Begins the moves of the plan, which then go on without the caller. Safe to repeat.
    async fn begin(&self, order: &Order) -> Result<Plan>;

    /// The moves that are running, and those that were undone within the last day.
    async fn list(&self) -> PartialList<MoveStatus>;

    /// Has the move undone. Fails once the other node has begun to use its copy.
    async fn cancel(&self, it: Move) -> Result<()>;

    /// Lets a node that was evacuated take new volumes again.
    async fn reopen(&self, node: NodeLabel) -> Result<()>;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    pub from: NodeLabel,
    /// Volumes that a workload uses with one of these go too. `None` evacuates the node: it gives up all its volumes
    /// and snapshots, and takes no new ones.
    pub volumes: Option<Vec<VolumeId>>,
    /// `None` spreads them over the nodes that have room.
    pub to: Option<NodeLabel>,
    /// For the volumes that are named. `None` keeps each in a pool of the name that it has now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<PoolName>,
    /// In bytes a second.
    pub rate: Option<Size>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    pub moves: Vec<Move>,
    /// Why each of the others stays.
    pub obstacles: Vec<String>,
}

/// Volumes that change nodes or pools together. Both nodes keep this on disk, so a field may be added, with a default, and none
/// renamed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Move {
    pub id: MoveId,
    pub from: NodeLabel,
    /// Tells the pool that it leaves from one that its node gets after losing that.
    pub from_pool: String,
    pub to: NodeLabel,
    pub items: Vec<MovedItem>,
    /// Whether an orchestrator has to follow it.
    pub is_orchestrated: bool,
    /// What the orchestrator stops and starts for it.
    pub workloads: BTreeSet<String>,
    /// In bytes a second, until the workload is stopped.
    pub rate: Option<Size>,
    pub phase: Phase,
    pub since: SystemTime,
    /// Why it is undone.
    pub reason: Option<String>,
}

impl Move {
    /// Its volumes only change pools, and so keep their ids.
    pub fn stays_on_its_node(&self) -> bool {
        self.from == self.to
    }

    /// Such as "node b" or "pool fast".
    pub fn destination(&self) -> String {
        match self.items.iter().find_map(|item| item.to_pool.as_ref()) {
            Some(pool) if self.stays_on_its_node() => format!("pool {pool}"),
            _ => format!("node {}", self.to),
        }
    }

    /// Its volumes, by their ids on the node that they leave.
    pub fn volumes(&self) -> Vec<VolumeId> {
        self.items.iter().filter(|item| !item.is_snapshot).map(|item| VolumeId::made(item.id.clone())).collect()
    }
}

/// A volume with its snapshots, or a snapshot whose volume is gone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MovedItem {
    /// On the node that it leaves.
    pub id: String,
    pub is_snapshot: bool,
    pub name: String,
    pub claim: Option<String>,
    pub snapshots: usize,
    /// The room that it needs.
    pub bytes: Size,
    /// The pool that it leaves.
    #[serde(default, skip_serializing_if = "PoolName::is_default")]
    pub pool: PoolName,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub to_pool: Option<PoolName>,
}

impl MovedItem {
    pub fn target_pool(&self) -> &PoolName {
        self.to_pool.as_ref().unwrap_or(&self.pool)
    }

    pub fn label(&self) -> String {
        self.claim.clone().filter(|_| !self.is_snapshot).unwrap_or_else(|| self.name.clone())
    }
}

/// A move goes through the first four in order. It can be undone from the first three, and from the fourth until the
/// other node has put its copy in place.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// The workload runs.
    Copying,
    /// The workload is being stopped. A volume that it has let go of cannot be mounted again.
    Stopping,
    /// Neither copy can be used, while the last changes are sent.
    Sealed,
    /// The new copy is whole, and is the only one that can be used.
    HandedOver,
    Undoing,
    Undone,
}

impl Phase {
    pub fn is_undone(self) -> bool {
        matches!(self, Self::Undoing | Self::Undone)
    }

    /// Whether the old copy can no longer change.
    pub fn is_sealed(self) -> bool {
        matches!(self, Self::Sealed | Self::HandedOver)
    }
}

/// The names of the fields are those of `--output json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MoveStatus {
    #[serde(flatten)]
    pub it: Move,
    /// The bytes of the pass that is running.
    pub done: u64,
    pub total: u64,
    /// What it waits for.
    pub waiting: Option<String>,
}

/// Safe as a file's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct MoveId(String);

impl MoveId {
    pub fn random() -> Self {
        Self(format!("move-{:016x}", fastrand::u64(..)))
    }
}

impl TryFrom<String> for MoveId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let is_plain = |rest: &str| (1..=64).contains(&rest.len()) && rest.bytes().all(|it| it.is_ascii_hexdigit());
        match text.strip_prefix("move-").is_some_and(is_plain) {
            true => Ok(Self(text)),
            false => Err(Error::BadField { field: "the move's id", problem: "is none that stowage gave out".into() }),
        }
    }
}

impl fmt::Display for MoveId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
