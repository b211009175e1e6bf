//! The pool's record of nodes that are gone for good: a file `forgotten@<node>` for each.
//!
//! `stowage node forget` writes a line in it. An empty one comes from `--forget-nodes`, and only keeps the node from
//! mounting a shared volume: it is the flag that makes others overlook the node.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::Pool;
use crate::host::files;
use crate::volume::{NodeLabel, Result};

const PREFIX: &str = "forgotten@";

pub fn notice(pool: &Path, node: &NodeLabel) -> PathBuf {
    pool.join(format!("{PREFIX}{node}"))
}

pub fn is_declared(pool: &Path, node: &NodeLabel) -> Result<bool> {
    files::revalidate(pool);
    Ok(files::read(&notice(pool, node))?.is_some_and(|text| !text.is_empty()))
}

impl Pool {
    pub async fn forgotten(&self) -> Result<BTreeSet<NodeLabel>> {
        self.read(|root| {
            let pool = files::path_through(&root.folder);
            let names = files::names_in(&pool)?;
            let nodes = names.iter().filter_map(|name| NodeLabel::parse(name.strip_prefix(PREFIX)?));
            nodes.filter_map(|node| is_declared(&pool, &node).map(|is| is.then_some(node)).transpose()).collect()
        })
        .await
    }

    pub async fn set_forgotten(&self, node: NodeLabel, is_forgotten: bool) -> Result<()> {
        self.read(move |root| {
            let notice = notice(&files::path_through(&root.folder), &node);
            match is_forgotten {
                true => files::write(&notice, b"Gone for good. To take this back: stowage node forget --undo\n")?,
                false => files::remove(&notice)?,
            }
            Ok(files::sync_parent(&notice)?)
        })
        .await
    }
}
