//! What a backend is given when the driver starts, and what it gives back.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::future::{BoxFuture, LocalBoxFuture};

use super::pooled::Relay;
use super::{BackendKind, hcloud, linstor};
use crate::doctor::Checks;
use crate::host::Namespace;
use crate::host::container::Container;
use crate::metrics::Metrics;
use crate::node::Node;
use crate::peers::{Cluster, PeerServer, Peering};
use crate::pool::{ExtraPool, Headroom};
use crate::settings::{Mode, Result, host_name};
use crate::volume::{
    self, BackupAccess, Contents, ControllerBackend, Features, Fence, Members, Moves, NodeBackend, NodeId, NodeLabel,
    Orchestrator, Restorer,
};

pub struct Definition {
    pub features: Features,
    pub log_level: fn() -> Option<tracing::Level>,
    pub build: fn(Context<'_>) -> LocalBoxFuture<'_, Result<Backend>>,
}

pub struct Context<'a> {
    pub kind: BackendKind,
    pub driver: &'a str,
    pub mode: Mode,
    pub given_node_id: Option<&'a NodeId>,
    pub socket: Option<&'a Path>,
    pub pool: &'a Path,
    pub extra_pools: Vec<ExtraPool>,
    pub key_file: Option<&'a Path>,
    pub headroom: Option<Headroom>,
    pub peering: Option<Peering>,
    pub forgotten: BTreeSet<NodeLabel>,
    /// Where workloads get their volumes.
    pub namespace: Namespace,
    /// A folder on the node that outlasts the process.
    pub lasting_folder: PathBuf,
    pub container: Option<Container>,
    pub on_kubernetes: bool,
    /// Completes if the kubelet refuses the driver because a topology key is a node label with another value.
    pub label_collision: Option<BoxFuture<'static, ()>>,
    /// `None` unless this process is a controller under Kubernetes or Nomad.
    pub orchestrator: Option<Arc<dyn Orchestrator>>,
    /// `None` unless a backup repository is set.
    pub restorer: Option<Arc<dyn Restorer>>,
    pub linstor: &'a linstor::Flags,
    pub hcloud: &'a hcloud::Flags,
}

impl Context<'_> {
    pub(super) fn node_id(&self) -> Result<NodeId> {
        self.given_node_id.cloned().map_or_else(host_name, Ok)
    }

    pub(super) fn node(&self, id: NodeId, backend: impl NodeBackend + 'static) -> Arc<Node> {
        Node::new(id, self.kind.features(), Arc::new(backend), self.namespace.clone())
    }
}

/// All that a running driver knows of its backend.
pub struct Backend {
    pub features: Features,
    /// A node of a pool has one too, for stowage's own commands.
    pub controller: Option<Arc<dyn ControllerBackend>>,
    /// `None` in a process that mounts nothing.
    pub node: Option<Arc<Node>>,
    /// `None` unless the process can both find a volume and open it.
    pub contents: Option<Box<dyn Contents>>,
    /// `None` in a process that mounts nothing.
    pub backup_access: Option<Arc<dyn BackupAccess>>,
    /// `None` unless the process has peers to ask.
    pub cluster: Option<Arc<Cluster>>,
    /// `None` unless the process has peers that can open volumes for it.
    pub relay: Option<Relay>,
    /// `None` unless the process is a controller that can prove a node to be cut off.
    pub fence: Option<Arc<dyn Fence>>,
    /// `None` if the backend keeps no record of nodes.
    pub members: Option<Arc<dyn Members>>,
    /// `None` unless the process is a controller of volumes that each lie on one of several nodes.
    pub moves: Option<Arc<dyn Moves>>,
    pub checks: Arc<dyn Checks>,
    pub metrics: Option<Box<dyn Metrics>>,
    pub pool_path: Option<PathBuf>,
    pub peer_server: Option<PeerServer>,
}

impl Backend {
    pub fn controller(&self) -> volume::Result<&Arc<dyn ControllerBackend>> {
        self.controller.as_ref().ok_or(volume::Error::NoController)
    }

    /// Fails, with the cause, while the backend cannot serve.
    pub async fn check_health(&self) -> volume::Result<()> {
        let Some(controller) = &self.controller else { return Ok(()) };
        controller.check_health().await
    }
}
