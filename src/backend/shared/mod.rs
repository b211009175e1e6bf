//! The `shared` backend: one pool, on a filesystem that every node has mounted.

mod claims;
mod folder;
mod locks;
mod presence;
mod relay;
mod release;
mod scope;
mod settle;
mod sources;
mod volumes;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use claims::Claims;
use locks::Locks;
pub use presence::Identity;
use presence::Presence;
pub use relay::Relay;
use scope::AllNodes;

use super::pool::{Pool, forgotten};
use crate::host::{Namespace, Watchdog};
use crate::volume::{NodeLabel, Result};

/// The pool's volumes, plus the folders in it that were there before.
#[derive(Clone)]
pub struct Shared {
    pub pool: Pool,
    scope: Arc<AllNodes>,
    watchdog: Arc<Watchdog>,
    /// Whether this node may have claims that no mount backs, or mounts with no claim.
    is_unsettled: Arc<AtomicBool>,
}

pub struct Settings {
    pub path: PathBuf,
    pub node: NodeLabel,
    /// `None` unless this process is the one that mounts volumes on this node.
    pub identity: Option<Identity>,
    /// `--forget-nodes`.
    pub forgotten: BTreeSet<NodeLabel>,
}

impl Settings {
    fn serves_node(&self) -> bool {
        self.identity.is_some()
    }

    /// Whether the node is gone for good, so that its claims and locks no longer count.
    fn is_forgotten(&self, node: &NodeLabel) -> Result<bool> {
        Ok(self.forgotten.contains(node) || forgotten::is_declared(&self.path, node)?)
    }
}

impl Shared {
    pub fn new(settings: Settings, namespace: Namespace) -> Self {
        let settings = Arc::new(settings);
        let (claims, locks) = (Claims(settings.clone()), Locks::new(settings.clone()));
        let presence = settings.identity.clone().map(|own| Presence::new(settings.node.clone(), own));
        let scope = Arc::new(AllNodes { path: settings.path.clone(), claims, locks, presence });
        let pool = Pool::new(settings.path.clone(), settings.node.clone(), scope.clone(), namespace);
        Self { pool, scope, watchdog: Arc::default(), is_unsettled: Arc::new(true.into()) }
    }
}
