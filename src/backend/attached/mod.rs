//! What the backends that attach disks have in common.

mod backups;
mod checks;
mod contents;
mod disk;
mod pending;

use std::sync::Arc;

use backups::DiskAccess;
use checks::ApiChecks;
use contents::DiskContents;
pub use disk::{AttachedDisk, is_whole, release_mapping, rescue_path};

use super::{Backend, Context};
use crate::node::Node;
use crate::volume::{ControllerBackend, HeldDisks};

/// `api_variable` is the one that says where the backend's API is.
pub fn build<C: ControllerBackend + HeldDisks + 'static>(
    context: &mut Context,
    controller: Option<Arc<C>>,
    node: Option<Arc<Node>>,
    api_variable: &'static str,
) -> Backend {
    let contents = |(disks, node)| Box::new(DiskContents::start(disks, node, &context.lasting_folder)) as _;
    let contents = controller.clone().zip(node.clone()).map(contents);
    let controller = controller.map(|controller| controller as _);
    let checks = ApiChecks { kind: context.kind, api_variable, controller: controller.clone(), node: node.clone() };
    let access = |node| Arc::new(DiskAccess::start(node, &context.lasting_folder)) as _;
    let backup_access = node.clone().map(access);
    let (cluster, peer_server) = context.peering.take().map_or((None, None), |peering| {
        peering.start_without_pool(context.driver, node.as_ref().map(|node| node.id.label()))
    });
    Backend {
        backup_access,
        cluster,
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
        peer_server,
    }
}
