//! Numbers each ruling, which is a `node forget` or its undo, in a file `peers/<node>.ruling`.
//!
//! A node that missed a ruling still has the earlier one. The numbers tell its peers which is later.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{OpenPool, Pool, forgotten};
use crate::host::files;
use crate::volume::{Error, NodeLabel, Result};

const SUFFIX: &str = ".ruling";

/// The greater of two rulings wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ruling {
    pub number: u64,
    pub is_forgotten: bool,
}

impl Pool {
    /// `number` defaults to one more than this pool's last. A shared pool has the only record, so it needs no number.
    pub async fn rule(&self, node: NodeLabel, is_forgotten: bool, number: Option<u64>) -> Result<()> {
        let problem = "is not a node's name; give it as `stowage status` shows it".into();
        let node = NodeLabel::parse(node.as_str()).ok_or(Error::BadField { field: "node", problem })?;
        if self.owner().is_none() {
            return self.read(move |root| forgotten::set(&root.folder, &node, is_forgotten)).await;
        }
        let name = format!("{node}{SUFFIX}");
        self.change(name.clone(), move |root| {
            let last = root.rulings()?.get(&node).map_or(0, |ruling| ruling.number);
            let number = number.unwrap_or(last.saturating_add(1));
            if number < last {
                return Ok(());
            }
            forgotten::set(&root.folder, &node, is_forgotten)?;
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
