//! What `stowage serve` needs of a backend, and what it gives one.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use prometheus_client::registry::Registry;

use super::container::Container;
use super::pools::{PeerServer, Peering};
use super::settings::{Backend, Serve};
use super::{Result, hcloud, linstor, pools};
use crate::backend::peers::Cluster;
use crate::backend::pool::Pool;
use crate::csi::DriverName;
use crate::host::Namespace;
use crate::kubernetes::kubelet::Kubelet;
use crate::volume::{Fence, NodeId, Sources, Volumes};

pub struct Surroundings<'a> {
    pub driver: &'a DriverName,
    pub namespace: Namespace,
    /// A folder on the node that outlasts the process.
    pub lasting_folder: PathBuf,
    pub container: Option<Container>,
    pub kubelet: Option<&'a Kubelet>,
    pub peering: Option<Peering>,
}

#[derive(Default)]
pub struct Assembly {
    pub volumes: Option<Arc<dyn Volumes>>,
    /// `None` in a process that mounts nothing.
    pub node: Option<(NodeId, Arc<dyn Sources>)>,
    /// `None` unless the process is a controller, and its backend can prove that a node is cut off.
    pub fence: Option<Arc<dyn Fence>>,
    pub has_topology: bool,
    pub pool: Option<Pool>,
    pub cluster: Option<Arc<Cluster>>,
    pub peer_server: Option<PeerServer>,
    /// Metrics that only this backend has, and the address at which its upstream driver serves them.
    pub metrics: Registry,
    pub metrics_listen: Option<SocketAddr>,
}

impl Assembly {
    pub async fn new(settings: &Serve, around: Surroundings<'_>) -> Result<Self> {
        match settings.backend {
            Backend::Local | Backend::Shared => pools::assemble(settings, around).await,
            Backend::Linstor => linstor::assemble(settings, around),
            Backend::Hcloud => hcloud::assemble(settings, around).await,
        }
    }
}
