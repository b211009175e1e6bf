//! The CSI services. A handler parses its request, makes one call and converts the answer.

mod call;
mod controller;
mod identity;
mod node;
pub mod proto;
mod reply;
mod request;
pub mod transport;

use std::sync::Arc;

pub use call::NOTHING_MADE;
pub use identity::DriverName;
use proto::controller_server::ControllerServer;
use proto::identity_server::IdentityServer;
use proto::node_server::NodeServer;
use tonic::service::Routes;
use transport::MAX_MESSAGE_BYTES;

use crate::node::Node;
use crate::volume::{NodeId, Volumes};

pub struct Driver {
    pub name: DriverName,
    /// Asked by Probe, whether or not the controller service runs.
    pub volumes: Option<Arc<dyn Volumes>>,
    pub has_topology: bool,
    pub serves_controller: bool,
    pub node: Option<(NodeId, Node)>,
}

impl Driver {
    /// A service that is left out answers `UNIMPLEMENTED`.
    pub fn routes(self) -> Routes {
        let Self { name, volumes, has_topology, serves_controller, node } = self;
        let identity = identity::Service { name, volumes: volumes.clone(), has_topology };
        let mut routes = Routes::new(IdentityServer::new(identity).max_decoding_message_size(MAX_MESSAGE_BYTES));
        if let Some(volumes) = volumes.filter(|_| serves_controller) {
            let server = ControllerServer::new(controller::Service { volumes });
            routes = routes.add_service(server.max_decoding_message_size(MAX_MESSAGE_BYTES));
        }
        if let Some((id, node)) = node {
            let server = NodeServer::new(node::Service { id, node });
            routes = routes.add_service(server.max_decoding_message_size(MAX_MESSAGE_BYTES));
        }
        routes
    }
}
