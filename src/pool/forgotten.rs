//! The pool's record of nodes that are gone for good: a file `forgotten@<node>` for each.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use super::{OpenPool, Pool, reserve};
use crate::host::files;
use crate::volume::{NodeLabel, Result};

const PREFIX: &str = "forgotten@";

fn file(pool: &Path, node: &NodeLabel) -> PathBuf {
    pool.join(format!("{PREFIX}{node}"))
}

/// The file is opened, since NFS may answer a `stat` from its cache.
pub fn is_forgotten(pool: &Path, node: &NodeLabel) -> Result<bool> {
    files::revalidate(pool);
    Ok(files::read(&file(pool, node))?.is_some())
}

pub fn set(pool: &File, node: &NodeLabel, is_forgotten: bool) -> Result<()> {
    let path = file(&files::path_through(pool), node);
    let write = || Ok(files::write(&path, b"Gone for good. To take this back: stowage node forget --undo\n")?);
    match (is_forgotten, files::read(&path)?) {
        (false, _) => files::remove(&path)?,

        // Even an empty file counts, so a failure must not leave a new one.
        (true, None) => reserve::spend_if_full(pool, write).inspect_err(|_| drop(files::remove(&path)))?,
        (true, Some(_)) => reserve::spend_if_full(pool, write)?,
    }
    Ok(files::sync_parent(&path)?)
}

impl OpenPool<'_> {
    fn forgotten(&self) -> Result<BTreeSet<NodeLabel>> {
        let names = files::names_in(&files::path_through(&self.folder))?;
        Ok(names.iter().filter_map(|name| NodeLabel::parse(name.strip_prefix(PREFIX)?)).collect())
    }
}

impl Pool {
    pub async fn forgotten(&self) -> Result<BTreeSet<NodeLabel>> {
        self.read(|root| root.forgotten()).await
    }

    /// What each answer to a peer carries: whether the pool may hold data, and the forgotten nodes.
    pub async fn summary(&self) -> (bool, BTreeSet<NodeLabel>) {
        let read = self.read(|root| Ok((root.pool.marker_check.has_content()?, root.forgotten()?)));
        read.await.unwrap_or((true, BTreeSet::new()))
    }
}
