//! Filesystems for many nodes, on backends whose volumes have one. One node mounts the volume and serves it over NFS.
//!
//! NFS never touches a real network. Each client and each server has a loopback of its own, and stowage carries the
//! bytes between them over the peer port. So a mount's address stays the same wherever its server goes.
//!
//! A node's [`Agent`] has its mounts and its exports. A controller's [`Broker`] decides which node serves a volume, and
//! which may reach it.

mod agent;
mod broker;
mod error;
mod export;
mod exports;
mod folder;
mod forward;
mod mounts;
mod placement;
mod protocol;
mod reclaim;
mod turns;
mod uplink;

use std::path::PathBuf;
use std::sync::Arc;

pub use agent::Agent;
pub use broker::Broker;
use error::NfsError;
use folder::Folder;
pub use protocol::Task;

use crate::backend::Backend;
use crate::host::Namespace;
use crate::settings::Mode;
use crate::volume::{AccessMode, Capability, Features, Orchestrator};

pub struct Nfs {
    /// `None` in a process that mounts nothing.
    pub agent: Option<Arc<Agent>>,
    /// `None` in a process that is no controller, and on a backend that needs no NFS.
    pub broker: Option<Arc<Broker>>,
}

/// The driver that NFS is added to.
pub struct Setting<'a> {
    pub driver: &'a str,
    pub mode: Mode,
    pub orchestrator: Option<Arc<dyn Orchestrator>>,
    pub namespace: Namespace,
    /// The path, in `namespace`, of a folder that outlasts the process, with its mounts.
    pub lasting_folder: PathBuf,
}

impl Nfs {
    /// Goes on with the exports and the mounts that the last process had.
    pub async fn start(backend: &Backend, setting: Setting<'_>) -> Self {
        let Setting { driver, mode, orchestrator, namespace, lasting_folder } = setting;
        let (folder, dialer) = (Folder::new(namespace, lasting_folder, driver), backend.peer_server.as_ref());
        let dialer = dialer.map(|server| server.dialer.clone());
        let agent = backend.node.clone().map(|node| Agent::new(node, folder, dialer, mode.serves_controller()));
        let controller = backend.controller.clone().filter(|_| mode.serves_controller() && backend.features.exports);
        let broker = controller.map(|controller| Broker::start(controller, backend, agent.clone(), orchestrator));
        if let Some(agent) = &agent {
            agent.resume().await;
        }
        Self { agent, broker }
    }
}

/// Whether the backend needs NFS to give a volume this capability.
fn is_needed(features: Features, capability: &Capability) -> bool {
    let is_for_readers = capability.mode == AccessMode::ClusterReaders && features.attaches_to_many_readers;
    features.exports && capability.spans_nodes_with_files() && !is_for_readers
}
