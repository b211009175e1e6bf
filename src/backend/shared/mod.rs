//! The `shared` backend: one pool, on a filesystem that every node has mounted.

mod locks;
mod mount_records;
mod presence;
mod scope;
mod settle;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use presence::Identity;
use scope::AllNodes;

use super::{Backend, Context, Definition, pooled};
use crate::host::Namespace;
use crate::peers::AnyNode;
use crate::pool::{Pool, Pools};
use crate::settings::Result;
use crate::volume::{Features, NodeLabel};

pub const DEFINITION: Definition = Definition {
    features: Features { exports: false, has_topology: false, applies_mount_group: true, ..Features::BASE },
    log_level: || None,
    build: |context| Box::pin(async { build(context) }),
};

struct Settings {
    path: PathBuf,
    node: NodeLabel,
    /// `None` unless this process is the one that mounts volumes on this node.
    identity: Option<Identity>,
    /// `--forget-nodes`. They are recorded in the pool when it is opened, as `stowage node forget` would.
    to_forget: BTreeSet<NodeLabel>,
}

fn build(context: Context) -> Result<Backend> {
    let driver = format!("{:?} {:?}", context.lasting_folder, context.socket);
    let identity = context.mode.serves_node().then(|| Identity::on_this_machine(&driver));
    let (path, node, to_forget) = (context.pool.into(), context.node_id()?.label(), context.forgotten.clone());
    let (pool, scope) = AllNodes::pool(Settings { path, node, identity, to_forget }, context.namespace.clone());
    let pools = Pools::alone(pooled::configure(&context, pool.clone()));
    let backend = pooled::build(context, pools, |cluster| Arc::new(AnyNode(cluster)))?;
    if backend.node.is_some() {
        scope.settle_in_background(pool);
    }
    Ok(backend)
}

/// The pool, for a process that only looks at it.
pub fn pool(path: PathBuf, node: NodeLabel, namespace: Namespace) -> Pool {
    AllNodes::pool(Settings { path, node, identity: None, to_forget: BTreeSet::new() }, namespace).0
}
