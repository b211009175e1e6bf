//! Numbers each forgetting of a node and each undoing of that, in a file `peers/<node>.ruling`.
//!
//! A node that was away for one still has the record from before. The numbers tell its peers which record is the later.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::open::OpenPool;
use super::{Pool, forgotten};
use crate::host::files;
use crate::volume::{Error, NodeLabel, Result, uninterrupted};

const SUFFIX: &str = ".ruling";

/// Of two, the greater holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ruling {
    pub number: u64,
    pub is_forgotten: bool,
}

impl Pool {
    /// With no `number`, it is the next after this pool's own. A shared pool is the only one, and needs none.
    pub async fn rule(&self, node: NodeLabel, is_forgotten: bool, number: Option<u64>) -> Result<()> {
        let node = NodeLabel::parse(node.as_str()).ok_or(Error::Missing("valid node"))?;
        if self.owner().is_none() {
            return self.set_forgotten(node, is_forgotten).await;
        }
        let (pool, name) = (self.clone(), format!("{node}{SUFFIX}"));
        let guard = self.locks.lock(&name).await?;
        let of = node.clone();
        let last = self.read(move |root| Ok(root.rulings()?.get(&of).map_or(0, |ruling| ruling.number))).await?;
        let number = number.unwrap_or(last.saturating_add(1));
        if number < last {
            return Ok(());
        }
        self.set_forgotten(node, is_forgotten).await?;
        uninterrupted(guard, move || {
            let root = pool.root()?;
            files::make_private_folder(&root.catalog_folder())?;
            files::sync_parent(&root.catalog_folder())?;
            Ok(files::replace(&root.catalog_folder().join(name), number.to_string().as_bytes())?)
        })
        .await
    }
}

impl OpenPool<'_> {
    pub(super) fn rulings(&self) -> Result<BTreeMap<NodeLabel, Ruling>> {
        let (folder, mut rulings) = (self.catalog_folder(), BTreeMap::new());
        for name in files::names_if_any(&folder)? {
            let Some(node) = name.strip_suffix(SUFFIX).and_then(NodeLabel::parse) else { continue };
            let text = files::read(&folder.join(&name))?.unwrap_or_default();
            let number = str::from_utf8(&text).ok().and_then(|text| text.parse().ok()).unwrap_or_default();
            let is_forgotten = forgotten::is_forgotten(&files::path_through(&self.folder), &node)?;
            rulings.insert(node, Ruling { number, is_forgotten });
        }
        Ok(rulings)
    }
}
