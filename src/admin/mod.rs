//! What an operator can ask of a running driver beyond CSI.

pub mod doctor;
mod inventory;
mod nodes;
pub mod transfer;

use std::path::PathBuf;
use std::sync::Arc;

pub use inventory::{Inventory, SnapshotInfo, VolumeInfo};
pub use nodes::NodeInfo;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::watch;

use crate::backend::peers::Cluster;
use crate::backend::pool::Pool;
use crate::host::Namespace;
use crate::node::Node;
use crate::nomad;
use crate::volume::{Absence, Error, NodeId, Result, Volumes};

/// A command may be of another release than the driver, so a field may be added, with a default, and none renamed.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Answered with a [`DriverInfo`].
    Describe,
    /// Answered with an [`Inventory`] of [`VolumeInfo`]. Measuring a directory reads all of it.
    Volumes { measure: bool },
    /// By its id, its name or its claim. Answered with a [`VolumeInfo`].
    Volume { named: String, measure: bool },
    /// Answered with an [`Inventory`] of [`SnapshotInfo`].
    Snapshots,
    /// By its id or its name. Answered with a [`SnapshotInfo`].
    Snapshot { named: String },
    /// Answered with a list of [`NodeInfo`].
    Nodes,
    /// Declares a node gone for good, or takes that back. Answered with the nodes that now keep the record.
    Forget { node: NodeId, undo: bool },
    /// Frees the shared volumes that a stopped node had mounted. Answered with their ids.
    Release { node: NodeId, absence: Absence },
    /// Gives up the pool that a node has lost. Answered like `Forget`.
    ForgetLostPool { node: NodeId },
    /// Answered with what [`doctor::examine`] finds.
    Checkup,
}

impl Request {
    /// For the log and the metrics.
    pub fn method(&self) -> &'static str {
        match self {
            Self::Describe => "AdminDescribe",
            Self::Volumes { .. } | Self::Volume { .. } => "AdminVolumes",
            Self::Snapshots | Self::Snapshot { .. } => "AdminSnapshots",
            Self::Nodes => "AdminNodes",
            Self::Release { .. } => "AdminRelease",
            Self::Forget { .. } | Self::ForgetLostPool { .. } => "AdminForget",
            Self::Checkup => "AdminCheckup",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DriverInfo {
    pub version: String,
    pub driver: String,
    pub backend: String,
    /// `None` in a process that mounts nothing.
    pub node: Option<NodeId>,
    pub serves_controller: bool,
    pub pool: Option<PathBuf>,
    pub kubelet_dir: Option<PathBuf>,
}

/// The parts of one running driver.
pub struct Admin {
    pub info: DriverInfo,
    /// `None` on a node of `linstor` or `hcloud`.
    pub volumes: Option<Arc<dyn Volumes>>,
    pub node: Option<Arc<Node>>,
    pub pool: Option<Pool>,
    pub cluster: Option<Arc<Cluster>>,
    /// Where workloads get their volumes.
    pub namespace: Namespace,
    /// Why the kubelet has not registered the driver, while it has not.
    pub registration: Option<watch::Receiver<Option<String>>>,
    pub nomad: Option<Arc<nomad::Task>>,
}

impl Admin {
    pub async fn answer(&self, request: Request) -> Result<Value> {
        match request {
            Request::Describe => json(&self.info),
            Request::Volumes { measure } => json(self.list_volumes(measure).await?),
            Request::Volume { named, measure } => json(self.find_volume(&named, measure).await?),
            Request::Snapshots => json(self.list_snapshots().await?),
            Request::Snapshot { named } => json(self.find_snapshot(&named).await?),
            Request::Nodes => json(self.list_nodes().await?),
            Request::Forget { node, undo } => json(self.forget(node.label(), undo).await?),
            Request::Release { node, absence } => json(self.volumes()?.release_node(node.label(), absence).await?),
            Request::ForgetLostPool { node } => json(self.forget_lost_pool(node.label()).await?),
            Request::Checkup => json(doctor::examine(self).await),
        }
    }

    pub fn volumes(&self) -> Result<&Arc<dyn Volumes>> {
        self.volumes.as_ref().ok_or(Error::NoController)
    }
}

fn json(value: impl Serialize) -> Result<Value> {
    Ok(serde_json::to_value(value)?)
}
