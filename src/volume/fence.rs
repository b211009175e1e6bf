//! How a backend proves that a lost node can no longer write to a volume.

use std::collections::BTreeSet;

use async_trait::async_trait;

use super::{NodeId, Result, VolumeId};

#[async_trait]
pub trait Fence: Send + Sync {
    /// The nodes that the storage itself has lost touch with, or whose I/O it fails. This is only a hint, and is cheap
    /// enough to ask every second.
    async fn suspects(&self) -> Result<BTreeSet<NodeId>> {
        Ok(BTreeSet::new())
    }

    /// Changes nothing.
    async fn status(&self, id: &VolumeId, node: &NodeId) -> Result<FenceStatus>;

    /// Succeeds only once the node cannot write to the volume. It checks the status again first, and is safe to repeat.
    async fn cut_off(&self, id: &VolumeId, node: &NodeId) -> Result<()>;
}

/// Where a node stands with a volume. Each carries its evidence, as a clause for an operator to read.
#[derive(Clone, Debug, PartialEq)]
pub enum FenceStatus {
    /// The node is out of touch, and the volume can serve another once this one is cut off.
    Lost(String),
    /// The storage still shows the node, which may be writing.
    Present(String),
    /// The storage shows the node, but fails its I/O until all that use the volume there have let go.
    Failing(String),
    /// Too little of the volume is left for another node to take over.
    NoQuorum(String),
    /// Nothing would stop the node from writing, as with a volume that has no quorum set up.
    Unprovable(String),
}
