//! What a local pool knows of every node's pool: a folder `peers/<node>@<pool id>` with an empty file for each entry.
//!
//! A catalog is consulted only while its node does not answer. One entry too many makes a call wait for the node, and
//! one too few could give a name two volumes. So an entry is added before its volume is made, and removed after it is
//! gone.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

pub use super::marker::History;
use super::open::SCRATCH;
pub use super::rulings::Ruling;
use super::scratch::key_of_scratch;
use super::{EntryKind, Key, OpenPool, Pool};
use crate::host::lock::Sharing;
use crate::host::{self, Context, files};
use crate::volume::{NodeLabel, Result, digest};

const CATALOGS: &str = "peers";
/// Present once a catalog has been compared with its pool. It holds the node's address.
const COMPLETE: &str = "complete";
/// How long after its announcement an entry may still be on its way to its node.
const RECENT: Duration = Duration::from_secs(30);

/// Keeps an entry from being announced anew between a look at its age and its removal. No sync is made under it.
static EDITING: Mutex<()> = Mutex::new(());

/// One pool of one node. Its text is safe as a folder's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PoolRef {
    pub node: NodeLabel,
    id: String,
}

impl PoolRef {
    pub fn new(node: NodeLabel, id: &str) -> Self {
        Self { node, id: if Self::is_plain(id) { id.to_owned() } else { digest(id) } }
    }

    fn parse(text: &str) -> Option<Self> {
        let (node, id) = text.split_once('@').filter(|(_, id)| Self::is_plain(id))?;
        Some(Self { node: NodeLabel::parse(node)?, id: id.to_owned() })
    }

    fn is_plain(id: &str) -> bool {
        (1..=64).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric())
    }
}

impl fmt::Display for PoolRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.node, self.id)
    }
}

/// These types become paths, so a peer's values are checked as they are read.
macro_rules! serde_as_text {
    ($type:ty, $parse:path) => {
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
                $parse(&String::deserialize(deserializer)?).ok_or_else(|| de::Error::custom("malformed name"))
            }
        }
    };
}
serde_as_text!(PoolRef, PoolRef::parse);
serde_as_text!(Key, Key::parse_any);

/// What a pool knows about one key, apart from whether it has the entry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Overview {
    /// Whether it is building or deleting that entry.
    pub is_busy: bool,
    pub history: History,
    pub catalogs: Vec<Summary>,
    pub rulings: BTreeMap<NodeLabel, Ruling>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub pool: PoolRef,
    pub address: Option<SocketAddr>,
    pub is_complete: bool,
    pub holds_data: bool,
    pub has_it: bool,
}

/// Another node's pool, whose catalog has a key that was just announced.
#[derive(Debug, Serialize, Deserialize)]
pub struct Rival {
    pub pool: PoolRef,
    pub is_recent: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Holdings {
    pub pool: PoolRef,
    pub entries: BTreeSet<Key>,
    /// Being built or deleted.
    pub unfinished: BTreeSet<Key>,
    /// The [`fingerprint`] of each complete catalog that it keeps.
    pub catalogs: Vec<(PoolRef, String)>,
}

/// What a catalog is to become.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Catalog {
    pub pool: PoolRef,
    /// `None` keeps the one on record.
    pub address: Option<SocketAddr>,
    pub entries: BTreeSet<Key>,
    /// These keys are not removed, nor are recent ones. `None`, for a forgotten node, spares no key.
    pub unfinished: Option<BTreeSet<Key>>,
}

pub fn fingerprint(entries: &BTreeSet<Key>) -> String {
    digest(&entries.iter().map(Key::to_string).collect::<String>())
}

impl Pool {
    /// Whether another node was last known to have this entry. It serves a node that has no peers to ask.
    pub async fn is_in_another_catalog(&self, key: Key) -> Result<bool> {
        let (holders, forgotten) = (self.read(move |root| root.other_holders(&key)).await?, self.forgotten().await?);
        Ok(holders.iter().any(|node| !forgotten.contains(node)))
    }

    pub async fn overview(&self, key: Key) -> Result<Overview> {
        self.read(move |root| {
            let summaries = root.catalogs()?.into_iter().map(|(pool, folder)| summarize(pool, &folder, &key));
            let catalogs = summaries.collect::<Result<_>>()?;
            let (is_busy, history) = (root.unfinished()?.contains(&key), root.pool.marker_check.history()?);
            Ok(Overview { is_busy, history, catalogs, rulings: root.rulings()? })
        })
        .await
    }

    pub async fn holdings(&self) -> Result<Holdings> {
        self.read(|root| {
            // In this order, an entry that is moved into place meanwhile is in one set or the other.
            let unfinished = root.unfinished()?;
            let entries = root.keys(EntryKind::Volumes)?.into_iter().chain(root.keys(EntryKind::Snapshots)?).collect();
            let mut catalogs = Vec::new();
            for (pool, folder) in root.catalogs()? {
                if files::exists(&folder.join(COMPLETE))? {
                    catalogs.push((pool, fingerprint(&entries_in(&folder)?)));
                }
            }
            let pool = PoolRef::new(root.pool.node().clone(), &root.pool.known_id().unwrap_or_default());
            Ok(Holdings { pool, entries, unfinished, catalogs })
        })
        .await
    }

    /// Writes before it reads, so that of two rivals at least one sees the other.
    pub async fn announce(&self, pool: PoolRef, key: Key) -> Result<Vec<Rival>> {
        self.read(move |root| {
            let (folder, name) = (root.make_catalog(&pool)?, key.to_string());
            let added = {
                let _guard = EDITING.lock();
                touch(&folder.join(&name), SystemTime::now())
            };
            if let Err(error) = added {
                // A full pool must not stop creates on the others. It can still mark its catalog as incomplete.
                tracing::warn!(%pool, %error, "cannot keep a catalog complete");
                files::remove(&folder.join(COMPLETE))?;
            }
            files::sync(&folder)?;
            let mut rivals = Vec::new();
            for (other, folder) in root.catalogs()?.into_iter().filter(|(other, _)| other.node != pool.node) {
                rivals.extend(is_recent(&folder.join(&name))?.map(|is_recent| Rival { pool: other, is_recent }));
            }
            Ok(rivals)
        })
        .await
    }

    pub async fn withdraw(&self, node: NodeLabel, key: Key) -> Result<()> {
        self.read(move |root| {
            let mut catalogs = root.catalogs()?.into_iter().filter(|(pool, _)| pool.node == node);
            catalogs.try_for_each(|(_, folder)| files::remove(&folder.join(key.to_string())))?;
            root.remove_signpost_if_dead(&key)
        })
        .await
    }

    pub async fn set_catalog(&self, Catalog { pool, address, entries, unfinished }: Catalog) -> Result<()> {
        // The lock makes this the only writer of the address.
        self.change(pool.to_string(), move |root| {
            let folder = root.make_catalog(&pool)?;
            let present = entries_in(&folder)?;
            for key in present.difference(&entries) {
                let (_guard, file) = (EDITING.lock(), folder.join(key.to_string()));
                match &unfinished {
                    Some(unfinished) if unfinished.contains(key) || is_recent(&file)? == Some(true) => {}
                    _ => files::remove(&file)?,
                }
            }
            for key in entries.difference(&present) {
                let (_guard, file) = (EDITING.lock(), folder.join(key.to_string()));
                if !files::exists(&file)? {
                    touch(&file, SystemTime::UNIX_EPOCH)?;
                }
            }
            files::sync(&folder)?;
            root.remove_dead_signposts()?;
            let (complete, text) = (folder.join(COMPLETE), address.map(|address| address.to_string().into_bytes()));
            match (files::read(&complete)?, text) {
                (Some(old), new) if new.as_ref().is_none_or(|new| *new == old) => Ok(()),
                (_, new) => Ok(files::replace(&complete, &new.unwrap_or_default())?),
            }
        })
        .await
    }

    pub async fn drop_catalog(&self, pool: PoolRef, only_if_empty: bool) -> Result<()> {
        self.read(move |root| {
            let (_guard, folder) = (EDITING.lock(), root.catalog_folder().join(pool.to_string()));
            if files::exists(&folder)? && !(only_if_empty && holds_data(&folder)?) {
                files::remove(&folder.join(COMPLETE))?;
                files::remove(&folder)?;
            }
            Ok(())
        })
        .await
    }

    /// Records that the operator has given up these earlier pools of this node.
    pub async fn replace_pools(&self, pools: BTreeSet<PoolRef>) -> Result<()> {
        self.read(move |root| {
            let _lock = root.lock(&Key::of_marker(), Sharing::Exclusive)?;
            root.pool.marker_check.replace_pools(&root.folder, pools)
        })
        .await
    }
}

impl OpenPool<'_> {
    pub(super) fn catalog_folder(&self) -> PathBuf {
        files::path_through(&self.folder).join(CATALOGS)
    }

    fn catalogs(&self) -> Result<Vec<(PoolRef, PathBuf)>> {
        let folder = self.catalog_folder();
        let names = files::names_if_any(&folder)?;
        Ok(names.iter().filter_map(|name| Some((PoolRef::parse(name)?, folder.join(name)))).collect())
    }

    /// The other nodes that were last known to have this entry.
    pub(super) fn other_holders(&self, key: &Key) -> Result<Vec<NodeLabel>> {
        let mut holders = Vec::new();
        for (pool, folder) in self.catalogs()?.into_iter().filter(|(pool, _)| pool.node != *self.pool.node()) {
            holders.extend(files::exists(&folder.join(key.to_string()))?.then_some(pool.node));
        }
        Ok(holders)
    }

    fn make_catalog(&self, pool: &PoolRef) -> Result<PathBuf> {
        let folder = self.catalog_folder().join(pool.to_string());
        if !files::exists(&folder)? {
            // The outer folder may be left from a process that was killed before it synced.
            for level in [&self.catalog_folder(), &folder] {
                files::make_private_folder(level)?;
                files::sync_parent(level)?;
            }
        }
        Ok(folder)
    }

    /// The entries that are being built or deleted.
    pub(super) fn unfinished(&self) -> Result<BTreeSet<Key>> {
        Ok(files::names_in(&self.join(SCRATCH))?.iter().filter_map(|name| key_of_scratch(name)).collect())
    }
}

fn summarize(pool: PoolRef, folder: &Path, key: &Key) -> Result<Summary> {
    let complete = files::read(&folder.join(COMPLETE))?;
    Ok(Summary {
        pool,
        address: complete.as_ref().and_then(|text| str::from_utf8(text).ok()?.parse().ok()),
        is_complete: complete.is_some(),
        holds_data: holds_data(folder)?,
        has_it: files::exists(&folder.join(key.to_string()))?,
    })
}

/// Reads no further than the first entry.
fn holds_data(folder: &Path) -> Result<bool> {
    let look = || {
        for entry in files::absent_as_none(fs::read_dir(folder))?.into_iter().flatten() {
            if entry?.file_name().to_str().and_then(Key::parse_any).is_some() {
                return Ok(true);
            }
        }
        std::io::Result::Ok(false)
    };
    Ok(look().doing(|| format!("list {folder:?}"))?)
}

fn entries_in(folder: &Path) -> Result<BTreeSet<Key>> {
    Ok(files::names_if_any(folder)?.into_iter().filter_map(|name| Key::parse_any(&name)).collect())
}

fn touch(file: &Path, time: SystemTime) -> host::Result<()> {
    File::create(file).and_then(|file| file.set_modified(time)).doing(|| format!("create {file:?}"))
}

/// `None` if there is no such entry.
fn is_recent(file: &Path) -> host::Result<Option<bool>> {
    let announced = files::absent_as_none(fs::symlink_metadata(file).and_then(|status| status.modified()));
    Ok(announced.doing(|| format!("look at {file:?}"))?.map(|time| time.elapsed().is_ok_and(|age| age < RECENT)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_from_a_peer_cannot_lead_out_of_the_catalogs() {
        assert!(serde_json::from_str::<PoolRef>(r#""node-a@0123abcd""#).is_ok());
        for bad in ["../volumes@1", "a@../../volumes", "a@", "..@1", "a", "a@1/b"] {
            assert!(serde_json::from_value::<PoolRef>(bad.into()).is_err(), "{bad}");
        }
        assert!(serde_json::from_value::<Key>("../../pool.json".into()).is_err());
    }
}
