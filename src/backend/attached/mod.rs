//! What the backends that attach disks have in common.

mod checks;
mod contents;
mod disk;
mod pending;

use std::sync::Arc;

use checks::ApiChecks;
use contents::DiskContents;
pub use disk::{AttachedDisk, is_whole, rescue_path};

use super::{Backend, Context};
use crate::node::Node;
use crate::volume::{ControllerBackend, HeldDisks};

/// `api_variable` is the one that says where the backend's API is.
pub fn build<C: ControllerBackend + HeldDisks + 'static>(
    context: &Context,
    controller: Option<Arc<C>>,
    node: Option<Arc<Node>>,
    api_variable: &'static str,
) -> Backend {
    let contents = |(disks, node)| Box::new(DiskContents::start(disks, node, &context.lasting_folder)) as _;
    let contents = controller.clone().zip(node.clone()).map(contents);
    let controller = controller.map(|controller| controller as _);
    let checks = ApiChecks { kind: context.kind, api_variable, controller: controller.clone(), node: node.clone() };
    Backend {
        features: context.kind.features(),
        checks: Arc::new(checks),
        controller,
        node,
        contents,
        fence: None,
        moves: None,
        members: None,
        metrics: None,
        pool_path: None,
        relay: None,
        peer_server: None,
    }
}
