//! `pool.json`, which tells a pool from the bare folder that an unmounted disk leaves.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::catalog::PoolRef;
use super::extra::Membership;
use super::open::{FOLDERS, LOCKS};
use super::record::{self, Unreadable};
use super::scope::OWNER_ONLY;
use super::{EntryKind, Key, Scope};
use crate::host::lock::Sharing;
use crate::host::mount::Location;
use crate::host::space::Space;
use crate::host::{self, Context, files};
use crate::volume::{Error, LOCK_TIMEOUT, Mutex, NodeLabel, Result};

pub const MARKER: &str = "pool.json";
/// The layout of the pool. A later one is refused.
const FORMAT: u32 = 1;

/// An operator makes this file to say that the folder is to be used as it now is.
const OVERRIDE: &str = "start-afresh";

#[derive(Serialize, Deserialize)]
pub struct Marker {
    format: u32,
    id: String,
    /// The node that the ids of the pool's volumes name. A shared pool has none.
    pub node: Option<NodeLabel>,
    #[serde(default, skip_serializing_if = "History::is_empty")]
    history: History,
}

/// What a local pool's peers need to know of its past.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    /// Whether it has kept catalogs since it was made. If so, a node without a catalog has had no new volume since.
    pub has_always_kept_catalogs: bool,
    /// The node's earlier pools, which the operator has given up.
    pub replaces: BTreeSet<PoolRef>,
    /// The operator has started afresh, and the peers have not yet named the pools that this one replaces.
    pub replaces_any: bool,
}

impl History {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// Checks before each use that the folder still holds the pool.
pub struct MarkerCheck {
    pub path: PathBuf,
    pub node: NodeLabel,
    pub scope: Arc<dyn Scope>,
    /// `None` for the default pool.
    pub membership: Option<Membership>,
    known: Mutex<Option<Known>>,
}

struct Known {
    id: String,
    place: Location,
}

impl MarkerCheck {
    pub fn new(path: PathBuf, node: NodeLabel, scope: Arc<dyn Scope>, membership: Option<Membership>) -> Self {
        Self { path, node, scope, membership, known: Mutex::default() }
    }

    pub fn known_id(&self) -> Option<String> {
        self.known.lock().as_ref().map(|known| known.id.clone())
    }

    /// Where the pool lay when it was opened.
    pub fn known_place(&self) -> Option<Location> {
        self.known.lock().as_ref().map(|known| known.place.clone())
    }

    /// Opens the pool, or makes it where there has never been one. Its disk cannot be unmounted while the returned
    /// folder is open.
    pub fn open(&self) -> Result<File> {
        let opened = self.open_known().and_then(|known| known.map_or_else(|| self.open_anew(), Ok));
        opened.map_err(|error| if let Error::Host(cause) = error { self.unusable(cause.to_string()) } else { error })
    }

    pub fn unusable(&self, problem: String) -> Error {
        Error::PoolUnusable { pool: self.path.clone(), problem }
    }

    fn open_known(&self) -> Result<Option<File>> {
        let Some(folder) = files::absent_as_none(File::open(&self.path)).doing(|| "open it".into())? else {
            return Ok(None);
        };
        // Unlike a read, this always goes to a network filesystem's server.
        Space::at(&self.path)?;
        Ok(self.read()?.is_some_and(|marker| Some(marker.id) == self.known_id()).then_some(folder))
    }

    /// A lazy unmount works even while a folder is open. So each try for the lock checks the marker again, and all
    /// writes go through the descriptor, so that they cannot land in the bare folder beneath.
    fn open_anew(&self) -> Result<File> {
        self.admit()?;
        fs::create_dir_all(&self.path).doing(|| "create it".into())?;
        let folder = File::open(&self.path).doing(|| "open it".into())?;
        let try_lock =
            || self.admit().and_then(|_| self.scope.try_lock(&folder, &Key::of_marker(), Sharing::Exclusive));
        let _lock = super::open::wait_for_lock(LOCK_TIMEOUT, try_lock)?.ok_or_else(|| Error::Busy(MARKER.into()))?;
        let held = files::path_through(&folder);
        // The lock file may be there already. Not every filesystem keeps modes.
        let _ = fs::set_permissions(held.join(LOCKS), Permissions::from_mode(OWNER_ONLY));
        let marker = self.lay_out(&held, self.admit()?)?;
        // In this order, a caller that waits for the lock finds either the override or the pool that is known.
        self.scope.on_open(&folder, &marker.id)?;
        *self.known.lock() = Some(Known { id: marker.id.clone(), place: Location::of(folder.as_fd())? });
        self.membership.iter().try_for_each(|membership| membership.forget_unless(&marker.id))?;
        files::remove(&held.join(OVERRIDE))?;
        Ok(folder)
    }

    /// The marker, if there is one, of a folder that may be used as it is.
    pub fn admit(&self) -> Result<Option<Marker>> {
        files::revalidate(&self.path);
        let overridden = files::exists(&self.path.join(OVERRIDE))?;
        let found = self.read()?;
        if !overridden && self.is_displaced(found.as_ref())? {
            let caution =
                if self.scope.owner().is_none() { ", but only if all nodes see that very folder" } else { "" };
            return Err(self.unusable(format!(
                "its {MARKER} is missing or another pool's, so its disk is probably not mounted, or was wiped; mount \
                 the disk, or, to start a new pool in the folder as it is, create an empty file named {OVERRIDE} \
                 there{caution}. The volumes that the folder lacks then count as deleted"
            )));
        }
        if !overridden && found.is_none() {
            self.membership.iter().try_for_each(|membership| membership.check_has_disk(&self.path))?;
        }
        Ok(found)
    }

    /// Whether some other pool than the one found, if any, belongs here.
    fn is_displaced(&self, found: Option<&Marker>) -> Result<bool> {
        let found = found.map(|marker| marker.id.as_str());
        if let Some(known) = self.known_id() {
            return Ok(Some(known.as_str()) != found);
        }
        let noted = self.membership.as_ref().and_then(Membership::noted_id);
        Ok(noted.is_some_and(|id| Some(id.as_str()) != found)
            || self.scope.expects_another_pool(found)?
            || found.is_none() && self.has_content()?)
    }

    pub fn has_content(&self) -> Result<bool> {
        for kind in [EntryKind::Volumes, EntryKind::Snapshots] {
            let folder = self.path.join(kind.folder());
            let entries = files::absent_as_none(fs::read_dir(&folder)).doing(|| format!("list {folder:?}"))?;
            if entries.is_some_and(|mut entries| entries.next().is_some()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn history(&self) -> Result<History> {
        Ok(self.read()?.map(|marker| marker.history).unwrap_or_default())
    }

    /// The caller holds the marker's lock.
    pub fn replace_pools(&self, folder: &File, pools: BTreeSet<PoolRef>) -> Result<()> {
        let mut marker = self.admit()?.ok_or_else(|| self.unusable(format!("its {MARKER} is missing")))?;
        marker.history.replaces.extend(pools);
        marker.history.replaces_any = false;
        Ok(files::replace(&files::path_through(folder).join(MARKER), &record::encode(&marker)?)?)
    }

    /// Lays out whatever is missing. The marker comes last, so a pool that has one is complete.
    fn lay_out(&self, folder: &Path, found: Option<Marker>) -> Result<Marker> {
        for name in FOLDERS {
            files::make_private_folder(&folder.join(name))?;
        }
        let owner = self.scope.owner();
        let is_local = owner.is_some();
        let is_afresh = is_local && files::exists(&folder.join(OVERRIDE))?;
        let is_first = found.is_none();
        let (id, mut history) = match found {
            Some(marker) if marker.node.as_ref() == owner && is_afresh => (marker.id, marker.history),
            Some(marker) if marker.node.as_ref() == owner => return Ok(marker),
            Some(Marker { id, node: Some(node), history, .. }) if is_local => {
                if self.has_content()? {
                    let own = &self.node;
                    let problem = format!(
                        "its volumes name the node {node} and this is {own}; start stowage with --node-id {node}"
                    );
                    return Err(self.unusable(problem));
                }
                (id, history)
            }
            Some(Marker { node, .. }) => {
                let backend = if node.is_some() { "local" } else { "shared" };
                let problem = format!("it is a {backend} pool; use --backend {backend}, or another --pool");
                return Err(self.unusable(problem));
            }
            None => {
                let has_always_kept_catalogs = is_local && !is_afresh;
                (host::random_name()?, History { has_always_kept_catalogs, ..History::default() })
            }
        };
        history.replaces_any |= is_afresh;
        let marker = Marker { format: FORMAT, id, node: owner.cloned(), history };
        let (path, json) = (folder.join(MARKER), record::encode(&marker)?);
        if !is_first || is_local {
            files::replace(&path, &json)?;
        } else if !files::create_whole(&path, &json)? {
            // The lock does not keep out a machine that wrongly has this node's id, and which is refused only later.
            files::revalidate(&self.path);
            let first = self.read()?.ok_or_else(|| Error::Busy(MARKER.into()))?;
            return self.lay_out(folder, Some(first));
        }
        files::sync_parent(&self.path)?;
        Ok(marker)
    }

    fn read(&self) -> Result<Option<Marker>> {
        let Some(json) = files::read(&self.path.join(MARKER))? else { return Ok(None) };
        record::decode(&json, FORMAT).map(Some).map_err(|problem| {
            self.unusable(match problem {
                Unreadable::Newer(format) => {
                    format!("it has the newer format {format} and this release reads up to {FORMAT}; upgrade stowage")
                }
                Unreadable::Malformed(cause) => format!(
                    "its {MARKER} is damaged ({cause}); delete that file and create an empty one named {OVERRIDE}, \
                     which keeps all volumes"
                ),
            })
        })
    }
}
