//! The CSI services. A handler parses its request, makes one call and converts the answer.

pub mod admin;
mod call;
mod controller;
mod identity;
mod node;
pub mod proto;
mod reply;
mod request;
pub mod transfer;
pub mod transport;

use std::path::Path;
use std::sync::Arc;

pub use call::NOTHING_MADE;
pub use controller::BY_HAND;
pub use identity::DriverName;
use proto::controller_server::ControllerServer;
use proto::identity_server::IdentityServer;
use proto::node_server::NodeServer;
use tonic::service::Routes;
use transport::MAX_MESSAGE_BYTES;

use crate::admin::Admin;
use crate::nomad::{ControllerGuard, MountGuard, Probes};

/// What stowage's own commands call themselves. They are the operator's, and belong to no Nomad namespace.
pub const COMMAND_AGENT: &str = "stowage-command";

/// A service that is left out answers `UNIMPLEMENTED`.
pub fn routes(name: DriverName, has_topology: bool, driver: Arc<Admin>, lasting_folder: &Path) -> Routes {
    // Probe asks the backend, whether or not the controller service runs.
    let nomad = driver.nomad.clone().map(Probes::new);
    let identity = identity::Service { name, volumes: driver.volumes.clone(), has_topology, nomad };
    let mut routes = Routes::new(IdentityServer::new(identity).max_decoding_message_size(MAX_MESSAGE_BYTES));
    let here = driver.info.node.clone().zip(driver.node.clone());
    if let Some(volumes) = driver.volumes.clone().filter(|_| driver.info.serves_controller) {
        let nomad = driver.nomad.clone().map(|task| ControllerGuard::new(task, volumes.clone(), lasting_folder));
        let server =
            ControllerServer::new(controller::Service { volumes, here: here.clone(), nomad, admin: driver.clone() });
        routes = routes.add_service(server.max_decoding_message_size(MAX_MESSAGE_BYTES));
    }
    if let Some((id, node)) = here {
        let guard = MountGuard::new(node.clone(), driver.pool.clone(), driver.nomad.clone());
        let server = NodeServer::new(node::Service { id, node, guard });
        routes = routes.add_service(server.max_decoding_message_size(MAX_MESSAGE_BYTES));
    }
    let server = admin::AdminServer::new(admin::Service(driver.clone()));
    transfer::add_to(routes.add_service(server.max_decoding_message_size(MAX_MESSAGE_BYTES)), driver, lasting_folder)
}
