//! What a controller needs to know to plan moves, and the mark of a node that takes no new volumes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{MoveError, remove_if_any};
use crate::host::files;
use crate::pool::{Entry, EntryKind, Key, OpenPool, Pool};
use crate::volume::{Error, MovedItem, NodeLabel, Result, Size, VolumeId};

const EVACUATING: &str = "evacuating";

/// Part of every survey.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Standing {
    pub is_evacuating: bool,
    /// Whether anything is on its way from here or to here.
    pub has_moves: bool,
    /// What it can grant.
    pub room: Size,
    /// Where the entry in question lay before it came here.
    pub former_nodes: Vec<NodeLabel>,
}

impl Pool {
    pub async fn standing(&self, key: Key) -> Result<Standing> {
        self.read(move |root| {
            Ok(Standing {
                is_evacuating: root.is_evacuating()?,
                has_moves: root.has_moves()?,
                room: root.room()?.grantable(),
                former_nodes: root.read(&key).ok().flatten().map(|it| it.record.former_nodes).unwrap_or_default(),
            })
        })
        .await
    }

    /// False if the pool cannot be opened.
    pub async fn has_moves(&self) -> bool {
        self.read(|root| root.has_moves()).await.unwrap_or(false)
    }

    pub async fn set_evacuating(&self, is_evacuating: bool) -> Result<()> {
        self.change(EVACUATING.into(), move |root| match is_evacuating {
            true => root.write_note(&root.join(EVACUATING), &true),
            false => remove_if_any(&root.join(EVACUATING)),
        })
        .await
    }

    /// Those of `volumes` that are here, or with `None` all that the pool holds. What is damaged comes as its error.
    pub async fn weigh(&self, volumes: Option<Vec<VolumeId>>) -> Result<Vec<std::result::Result<MovedItem, String>>> {
        self.read(move |root| {
            let keys = match &volumes {
                Some(ids) => ids.iter().filter_map(|id| root.pool.volume_key(id).ok()).collect(),
                None => root.keys(EntryKind::Volumes)?,
            };
            let (mut snapshots, mut items) = (root.snapshots_by_volume()?, Vec::new());
            for key in keys {
                let own = snapshots.remove(&root.pool.id(&key)).unwrap_or_default();
                items.extend(root.read(&key).transpose().map(|volume| weigh(&volume?, &own)));
            }
            if volumes.is_none() {
                items.extend(snapshots.values().flatten().map(|snapshot| weigh(snapshot, &[])));
                items.extend(root.keys(EntryKind::Snapshots)?.iter().filter_map(|key| root.read(key).err()).map(Err));
            }
            Ok(items.into_iter().map(|item| item.map_err(|error| error.to_string())).collect())
        })
        .await
    }
}

impl OpenPool<'_> {
    fn has_moves(&self) -> Result<bool> {
        Ok(self.has_outgoing() || self.has_incoming()?)
    }

    pub fn is_evacuating(&self) -> Result<bool> {
        Ok(self.pool.owner().is_some() && files::exists(&self.join(EVACUATING))?)
    }

    pub fn check_takes_volumes(&self) -> Result<()> {
        if self.is_evacuating()? { Err(MoveError::Evacuating(self.pool.node().clone()).into()) } else { Ok(()) }
    }

    /// Leaves out those whose records are damaged.
    pub(super) fn snapshots_by_volume(&self) -> Result<BTreeMap<String, Vec<Entry>>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for key in self.keys(EntryKind::Snapshots)? {
            match self.read(&key) {
                Ok(Some(entry)) => {
                    all.entry(entry.record.origin.as_ref().map_or("", |it| it.id()).into()).or_default().push(entry);
                }
                Ok(None) | Err(Error::Damaged { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(all)
    }
}

fn weigh(entry: &Entry, snapshots: &[Entry]) -> Result<MovedItem> {
    let weigh_one = |entry: &Entry| {
        entry.check_content()?;
        Result::Ok(if entry.record.preallocate { entry.record.size } else { entry.store.used(entry)? }.0)
    };
    Ok(MovedItem {
        id: entry.id.clone(),
        is_snapshot: entry.key.kind == EntryKind::Snapshots,
        name: entry.record.name.as_str().into(),
        claim: entry.record.claim.clone(),
        snapshots: snapshots.len(),
        bytes: Size(snapshots.iter().chain([entry]).map(weigh_one).sum::<Result<_>>()?),
    })
}
