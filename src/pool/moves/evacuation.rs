//! What a controller needs to know to plan moves, and the mark of a node that takes no new volumes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{MoveError, remove_if_any};
use crate::host::files;
use crate::pool::{Entry, EntryKind, Key, OpenPool, Pool, Pools};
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
}

impl Pools {
    /// Those of `volumes` that are here, or with `None` all that the node holds. What is damaged comes as its error.
    pub async fn weigh(&self, volumes: Option<Vec<VolumeId>>) -> Result<Vec<std::result::Result<MovedItem, String>>> {
        let pools = self.clone();
        self.home
            .read(move |home| {
                let keys = match &volumes {
                    Some(ids) => ids.iter().filter_map(|id| home.pool.volume_key(id).ok()).collect(),
                    None => [home.keys(EntryKind::Volumes)?, home.keys(EntryKind::Snapshots)?].concat(),
                };
                let mut by_pool = BTreeMap::<_, Vec<_>>::new();
                keys.into_iter().for_each(|key| by_pool.entry(pools.holder(&key).name()).or_default().push(key));
                let mut items = Vec::new();
                for (name, keys) in by_pool {
                    let weighed = pools.named(name)?.root().and_then(|root| root.weigh(&keys));
                    items.extend(weighed.unwrap_or_else(|error| vec![Err(error)]));
                }
                Ok(items.into_iter().map(|item| item.map_err(|error| error.to_string())).collect())
            })
            .await
    }
}

impl OpenPool<'_> {
    /// A snapshot is an item of its own only if its volume is not here.
    fn weigh(&self, keys: &[Key]) -> Result<Vec<Result<MovedItem>>> {
        let (mut snapshots, mut items) = (self.snapshots_by_volume()?, Vec::new());
        let (volumes, loose): (Vec<_>, Vec<_>) = keys.iter().partition(|key| key.kind == EntryKind::Volumes);
        for key in volumes {
            let own = snapshots.remove(&self.pool.id(key)).unwrap_or_default();
            items.extend(self.read(key).transpose().map(|volume| weigh(self.pool, &volume?, &own)));
        }
        if !loose.is_empty() {
            items.extend(snapshots.values().flatten().map(|snapshot| weigh(self.pool, snapshot, &[])));
            items.extend(loose.into_iter().filter_map(|key| self.read(key).err()).map(Err));
        }
        Ok(items)
    }

    fn has_moves(&self) -> Result<bool> {
        Ok(self.has_outgoing() || self.has_incoming()?)
    }

    pub fn is_evacuating(&self) -> Result<bool> {
        Ok(self.pool.owner().is_some()
            && files::exists(&self.pool.home().unwrap_or(self.pool).path().join(EVACUATING))?)
    }

    pub fn check_takes_volumes(&self) -> Result<()> {
        if self.is_evacuating()? { Err(MoveError::Evacuating(self.pool.node().clone()).into()) } else { Ok(()) }
    }

    /// Leaves out those whose records are damaged.
    pub(super) fn snapshots_by_volume(&self) -> Result<BTreeMap<String, Vec<Entry>>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for key in self.keys(EntryKind::Snapshots)? {
            match self.read_own(&key) {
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

fn weigh(pool: &Pool, entry: &Entry, snapshots: &[Entry]) -> Result<MovedItem> {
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
        pool: pool.name().clone(),
        to_pool: None,
        bytes: Size(snapshots.iter().chain([entry]).map(weigh_one).sum::<Result<_>>()?),
    })
}
