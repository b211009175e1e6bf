//! The CSI services. A handler parses its request, makes one call and converts the answer.

pub mod admin;
mod call;
mod controller;
mod deadline;
mod health;
mod identity;
mod node;
pub mod proto;
mod reply;
mod request;
pub mod transfer;
pub mod transport;

use std::path::Path;
use std::sync::Arc;

pub use call::{NOTHING_MADE, STILL_COPYING};
pub use controller::BY_HAND;
pub use identity::{DriverName, is_domain_name};
use proto::controller_server::ControllerServer;
use proto::identity_server::IdentityServer;
use proto::node_server::NodeServer;
use tonic::service::Routes;
use transport::MAX_MESSAGE_BYTES;

use crate::admin::Admin;
use crate::nomad::{ControllerGuard, MountGuard, Probes, Task};

/// The user agent of stowage's own commands. They act for the operator, and belong to no Nomad namespace.
pub const COMMAND_AGENT: &str = "stowage-command";

/// A service that is left out answers `UNIMPLEMENTED`.
pub fn routes(admin: Arc<Admin>, nomad: Option<Arc<Task>>, lasting_folder: &Path) -> Routes {
    let Admin { info, backend, .. } = &*admin;
    let identity = identity::Service {
        name: info.driver.clone(),
        backend: backend.clone(),
        nomad: nomad.clone().map(Probes::new),
    };
    let mut routes = Routes::new(IdentityServer::new(identity).max_decoding_message_size(MAX_MESSAGE_BYTES));
    if let Some(controller) = backend.controller.clone().filter(|_| info.serves_controller) {
        let nomad = nomad.clone().map(|task| ControllerGuard::new(task, controller.clone(), lasting_folder));
        let service = controller::Service {
            backend: controller,
            features: backend.features,
            backs_up: admin.backups.repository.is_some(),
            node: backend.node.clone(),
            nomad,
            broker: admin.nfs.broker.clone(),
        };
        routes = routes.add_service(ControllerServer::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES));
    }
    if let Some(agent) = admin.nfs.agent.clone() {
        let service = node::Service { guard: MountGuard::new(agent.clone(), nomad), node: agent.node.clone(), agent };
        routes = routes.add_service(NodeServer::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES));
    }
    let commands = admin::AdminServer::new(admin::Service(admin.clone())).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let transfers = transfer::TransferServer::new(transfer::Service(admin));
    routes.add_service(commands).add_service(transfers.max_decoding_message_size(MAX_MESSAGE_BYTES))
}
