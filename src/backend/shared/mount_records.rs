//! Which nodes have a volume mounted, since no node sees another's mount table.
//!
//! `claims/<key>/<node>@<digest>[@sole|@many]` holds the path of one mount. It is written before the mount and removed
//! after it, under the volume's lock, and by its own node unless that is released or forgotten. So a record may outlive
//! its mount, and never the reverse.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Settings;
use crate::host::{files, machine};
use crate::pool::{Key, forgotten, reserve};
use crate::volume::{Error, NodeLabel, Result, VolumeId, digest, how_to_forget};

/// Earlier releases use this name on disk. It has nothing to do with PersistentVolumeClaims.
pub const MOUNT_RECORDS: &str = "claims";

pub struct MountRecords(pub(super) Arc<Settings>);

/// Whether a mount leaves room for other nodes.
#[derive(Clone, Copy, PartialEq)]
pub enum Exclusivity {
    /// Its access mode allows one node.
    Sole,
    Many,
    /// The mount was found and its access mode was not. It keeps out all nodes but those with such a mount too.
    Unknown,
}

impl Exclusivity {
    /// `Unknown` comes last, since every name ends with its empty suffix.
    const ALL: [Self; 3] = [Self::Sole, Self::Many, Self::Unknown];

    fn suffix(self) -> &'static str {
        match self {
            Self::Sole => "@sole",
            Self::Many => "@many",
            Self::Unknown => "",
        }
    }
}

struct MountRecord {
    node: NodeLabel,
    exclusivity: Exclusivity,
    file: PathBuf,
}

impl MountRecord {
    fn mount_point(&self) -> Result<PathBuf> {
        Ok(OsString::from_vec(files::read(&self.file)?.unwrap_or_default()).into())
    }

    fn describe(&self) -> Result<String> {
        let (node, path) = (&self.node, self.mount_point()?);
        let release = format!("if {node} has stopped, run `stowage node release {node}`");
        Ok(format!("on node {node} at {path:?} ({release}, and if it is gone for good, {})", how_to_forget(Some(node))))
    }
}

impl MountRecords {
    /// Goes through the open `pool`, so that the record cannot land beneath a filesystem that was unmounted meanwhile.
    pub fn add(&self, pool: &File, key: &Key, mount_point: &Path, exclusivity: Exclusivity) -> Result<()> {
        if forgotten::is_forgotten(&self.0.path, &self.0.node)? {
            return Err(Error::Forgotten(self.0.node.clone()));
        }
        let records = files::path_through(pool).join(MOUNT_RECORDS);
        let folder = records.join(key.to_string());
        let stem = format!("{}@{}", self.0.node, mount_digest(mount_point));
        let name = format!("{stem}{}", exclusivity.suffix());
        reserve::spend_if_full(pool, || {
            files::make_private_folder(&records)?;
            files::make_private_folder(&folder)?;
            Ok(files::write(&folder.join(&name), mount_point.as_os_str().as_bytes())?)
        })?;
        for earlier in files::names_in(&folder)?.iter().filter(|other| other.starts_with(&stem) && **other != name) {
            files::remove(&folder.join(earlier))?;
        }
        files::sync(&folder)?;
        Ok(files::sync_parent(&folder)?)
    }

    /// Whether a record guards the mount at `point`. It may belong to another driver on this machine.
    pub fn covers(&self, key: &Key, point: &Path) -> Result<bool> {
        let mount = mount_digest(point);
        Ok(self.on(key)?.iter().any(|record| self.is_own(record) || record.file.to_string_lossy().contains(&mount)))
    }

    /// The exclusivity of a new mount whose access mode allows one node. Fails if another node has the volume.
    pub fn exclusivity_for_one_node(
        &self,
        key: &Key,
        is_mounted: impl Fn(&Path) -> Result<bool>,
    ) -> Result<Exclusivity> {
        let holders = self.in_force(key)?.into_iter().filter(|record| record.exclusivity != Exclusivity::Many);
        let (own, others): (Vec<_>, Vec<_>) = holders.partition(|record| self.is_own(record));
        let Some(rival) = others.iter().max_by_key(|record| record.exclusivity == Exclusivity::Sole) else {
            return Ok(Exclusivity::Sole);
        };
        for record in own {
            let may_stay = record.exclusivity == Exclusivity::Sole || rival.exclusivity == Exclusivity::Unknown;
            if may_stay && is_mounted(&record.mount_point()?)? {
                return Ok(record.exclusivity);
            }
        }
        let place = format!("{}, and its access mode allows one node at a time", rival.describe()?);
        Err(Error::InUse { id: VolumeId::made(key.to_string()), place })
    }

    /// The error to report if another node took the volume while this one, which still has it mounted, was away.
    pub fn takeover(&self, key: &Key) -> Result<Option<Error>> {
        let (own, others): (Vec<_>, Vec<_>) = self.on(key)?.into_iter().partition(|record| self.is_own(record));
        let has_room = own.iter().any(|record| record.exclusivity != Exclusivity::Unknown);
        let holder = others.into_iter().find(|record| record.exclusivity == Exclusivity::Sole && !has_room);
        Ok(holder.map(|record| Error::TakenOver { id: key.to_string(), holder: record.node }))
    }

    pub fn remove_those_of(&self, node: &NodeLabel, key: &Key) -> Result<()> {
        // The folder stays: without the volume's lock, another node may be about to write in it.
        for record in self.on(key)?.iter().filter(|record| record.node == *node) {
            files::remove(&record.file)?;
        }
        Ok(())
    }

    /// Removes this node's records whose mounts are gone, and says whether all of them went. The last ones stay while
    /// any of `mounts` has no record, such as a bind mount of a subfolder.
    pub fn prune(&self, key: &Key, mounts: &[PathBuf], is_mounted: impl Fn(&Path) -> Result<bool>) -> Result<bool> {
        let (mut recorded, mut own_are_live) = (Vec::new(), Vec::new());
        for record in self.on(key)? {
            let point = record.mount_point()?;
            if self.is_own(&record) {
                own_are_live.push(is_mounted(&point)?);
            }
            recorded.push(point);
        }
        let are_last = !own_are_live.is_empty() && !own_are_live.contains(&true);
        if are_last && mounts.iter().any(|point| !recorded.contains(point)) {
            return Ok(false);
        }
        self.remove_if(key, |record| Ok(self.is_own(record) && !is_mounted(&record.mount_point()?)?))?;
        Ok(true)
    }

    fn remove_if(&self, key: &Key, is_void: impl Fn(&MountRecord) -> Result<bool>) -> Result<()> {
        for record in self.on(key)? {
            if is_void(&record)? {
                files::remove(&record.file)?;
            }
        }
        // This fails, rightly, while other records remain.
        let _ = std::fs::remove_dir(self.folder(key));
        Ok(())
    }

    /// Removes the records of forgotten nodes first, or they would count again after an undo.
    fn in_force(&self, key: &Key) -> Result<Vec<MountRecord>> {
        self.remove_if(key, |record| forgotten::is_forgotten(&self.0.path, &record.node))?;
        self.on(key)
    }

    /// Where the volume is mounted, as far as this process cannot see for itself.
    pub fn of_others(&self, key: &Key) -> Result<Option<String>> {
        let is_in_sight = |record: &MountRecord| self.0.identity.is_some() && self.is_own(record);
        self.in_force(key)?.iter().find(|record| !is_in_sight(record)).map(MountRecord::describe).transpose()
    }

    /// The volumes that the node has records for.
    pub fn keys_of(&self, node: &NodeLabel) -> Result<Vec<Key>> {
        let (names, mut keys) = (files::names_if_any(&self.0.path.join(MOUNT_RECORDS))?, Vec::new());
        for key in names.iter().filter_map(|name| Key::of_volume(name)) {
            if self.on(&key)?.iter().any(|record| record.node == *node) {
                keys.push(key);
            }
        }
        Ok(keys)
    }

    fn is_own(&self, record: &MountRecord) -> bool {
        record.node == self.0.node
    }

    fn on(&self, key: &Key) -> Result<Vec<MountRecord>> {
        let folder = self.folder(key);
        files::revalidate(&self.0.path);
        files::revalidate(&self.0.path.join(MOUNT_RECORDS));
        let record = |name: &String| {
            let exclusivity = Exclusivity::ALL.into_iter().find(|exclusivity| name.ends_with(exclusivity.suffix()))?;
            Some(MountRecord { node: NodeLabel::parse(name.split_once('@')?.0)?, exclusivity, file: folder.join(name) })
        };
        Ok(files::names_if_any(&folder)?.iter().filter_map(record).collect())
    }

    fn folder(&self, key: &Key) -> PathBuf {
        self.0.path.join(MOUNT_RECORDS).join(key.to_string())
    }
}

/// The path alone would not do: an orchestrator stages a volume at the same path on every node.
fn mount_digest(point: &Path) -> String {
    digest(&format!("{} {}", machine::mount_view(), point.display()))
}
