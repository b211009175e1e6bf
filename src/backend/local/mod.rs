//! The `local` backend: a pool on each node, and controllers that send each call to the node that it concerns.

mod placement;
mod router;
mod witness;

use std::fs::File;
use std::path::PathBuf;

pub use router::Router;
use witness::Witnesses;

use super::pool::{self, Key, Lock, Pool, Scope};
use crate::host::Namespace;
use crate::host::lock::Sharing;
use crate::volume::{NodeLabel, Result};

/// `lasting_folder` is one outside the pool that outlasts the process, where the pool's existence is noted.
pub fn pool(
    path: PathBuf,
    node: NodeLabel,
    serves_node: bool,
    namespace: Namespace,
    lasting_folder: Option<PathBuf>,
) -> Pool {
    let scope =
        OneNode { node: node.clone(), serves_node, witnesses: Witnesses { pool: path.clone(), lasting_folder } };
    Pool::new(path, node, std::sync::Arc::new(scope), namespace)
}

struct OneNode {
    node: NodeLabel,
    serves_node: bool,
    witnesses: Witnesses,
}

impl Scope for OneNode {
    fn owner(&self) -> Option<&NodeLabel> {
        Some(&self.node)
    }

    fn serves_node(&self) -> bool {
        self.serves_node
    }

    fn expects_another_pool(&self, found: Option<&str>) -> Result<bool> {
        Ok(self.witnesses.expect_another(found))
    }

    fn note_pool(&self, id: &str) {
        self.witnesses.record(id);
    }

    fn try_lock(&self, pool: &File, key: &Key, sharing: Sharing) -> Result<Option<Lock>> {
        pool::try_kernel_lock(pool, key, sharing)
    }

    fn check_images_are_safe(&self) -> Result<()> {
        Ok(())
    }

    fn use_elsewhere(&self, _: &Key) -> Result<Option<String>> {
        Ok(None)
    }
}
