//! The nodes that a backend keeps a record of, and what an operator can declare about one.

use std::collections::BTreeSet;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{NodeLabel, Result, VolumeId};

#[async_trait]
pub trait Members: Send + Sync {
    async fn list(&self) -> Result<Vec<NodeInfo>>;

    /// The nodes that have been declared gone for good.
    async fn forgotten(&self) -> Result<BTreeSet<NodeLabel>>;

    /// Declares a node gone for good, or takes that back. Returns the nodes that now keep the record.
    async fn forget(&self, node: NodeLabel, undo: bool) -> Result<Vec<NodeLabel>>;

    /// Gives up the pool that a node has lost, and keeps the node.
    async fn forget_lost_pool(&self, node: NodeLabel) -> Result<()>;

    /// Frees the volumes that a stopped node had mounted, and returns them. Fails while the node reaches the storage.
    /// The node may return afterwards.
    async fn release(&self, node: NodeLabel, absence: Absence) -> Result<Vec<VolumeId>>;
}

/// The names of the fields are those of `--output json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeInfo {
    /// `None` for an address that has never answered.
    pub name: Option<NodeLabel>,
    pub answers: bool,
    pub forgotten: bool,
    /// It takes no new volumes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub evacuating: bool,
    /// Why it does not answer, or if it does, what is wrong with its pool.
    pub problem: Option<String>,
}

/// What is known of a node that does not answer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Absence {
    /// An operator has said that it is off.
    Off,
    /// It may merely be cut off, so it keeps its images: a second writer would destroy them.
    Unexplained,
}
