//! Which nodes have a volume mounted, since no node sees another's mount table.
//!
//! `claims/<key>/<node>@<digest>[@<tenure>]` holds the path of one mount. It is written before the mount and removed
//! after it, under the volume's lock, and by its own node unless that is released or forgotten. So a claim may outlive
//! its mount, and never the reverse.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Settings;
use crate::backend::pool::{Key, Shelf, forgotten, reserve};
use crate::host::{files, machine};
use crate::volume::{Error, FORGET, NodeLabel, Result, VolumeId, digest};

pub const CLAIMS: &str = "claims";

pub struct Claims(pub Arc<Settings>);

/// Whether a mount leaves room for other nodes.
#[derive(Clone, Copy, PartialEq)]
pub enum Tenure {
    /// Its access mode allows one node.
    Sole,
    Many,
    /// The mount was found and its access mode was not. It keeps new nodes out, and not those that have such a mount too.
    Unknown,
}

impl Tenure {
    const ALL: [Self; 3] = [Self::Sole, Self::Many, Self::Unknown];

    fn suffix(self) -> &'static str {
        match self {
            Self::Sole => "@sole",
            Self::Many => "@many",
            Self::Unknown => "",
        }
    }
}

struct Claim {
    node: NodeLabel,
    tenure: Tenure,
    file: PathBuf,
}

impl Claim {
    fn mount_point(&self) -> Result<PathBuf> {
        Ok(OsString::from_vec(files::read(&self.file)?.unwrap_or_default()).into())
    }

    fn describe(&self) -> Result<String> {
        let (node, path) = (&self.node, self.mount_point()?);
        let release = format!("if {node} has stopped, run `stowage node release {node}`");
        Ok(format!("on node {node} at {path:?} ({release}, and if it is gone for good, {FORGET})"))
    }
}

impl Claims {
    /// Goes through the open `pool`, so that the claim cannot land beneath a filesystem that was unmounted meanwhile.
    pub fn add(&self, pool: &File, key: &Key, mount_point: &Path, tenure: Tenure) -> Result<()> {
        if files::exists(&self.notice(&self.0.node))? {
            return Err(Error::Forgotten(self.0.node.clone()));
        }
        let claims = files::path_through(pool).join(CLAIMS);
        let folder = claims.join(key.to_string());
        let stem = format!("{}@{}", self.0.node, mount_digest(mount_point));
        let name = format!("{stem}{}", tenure.suffix());
        reserve::spend_if_full(pool, || {
            files::make_private_folder(&claims)?;
            files::make_private_folder(&folder)?;
            Ok(files::write(&folder.join(&name), mount_point.as_os_str().as_bytes())?)
        })?;
        for earlier in files::names_in(&folder)?.iter().filter(|other| other.starts_with(&stem) && **other != name) {
            files::remove(&folder.join(earlier))?;
        }
        files::sync(&folder)?;
        Ok(files::sync_parent(&folder)?)
    }

    /// Whether a claim guards the mount at `point`. It may be that of another driver on this machine.
    pub fn covers(&self, key: &Key, point: &Path) -> Result<bool> {
        let mount = mount_digest(point);
        Ok(self.on(key)?.iter().any(|claim| claim.node == self.0.node || claim.file.to_string_lossy().contains(&mount)))
    }

    /// The tenure of a new mount whose access mode allows one node. Fails if another node has the volume.
    pub fn sole_tenure(&self, id: &VolumeId, key: &Key, is_mounted: impl Fn(&Path) -> Result<bool>) -> Result<Tenure> {
        let holders = self.in_force(key)?.into_iter().filter(|claim| claim.tenure != Tenure::Many);
        let (own, others): (Vec<_>, Vec<_>) = holders.partition(|claim| claim.node == self.0.node);
        let Some(rival) = others.iter().max_by_key(|claim| claim.tenure == Tenure::Sole) else {
            return Ok(Tenure::Sole);
        };
        for claim in own.iter().filter(|claim| claim.tenure == Tenure::Sole || rival.tenure == Tenure::Unknown) {
            if is_mounted(&claim.mount_point()?)? {
                return Ok(claim.tenure);
            }
        }
        let place = format!("{}, and its access mode allows one node at a time", rival.describe()?);
        Err(Error::InUse { id: id.clone(), place })
    }

    /// The complaint, if another node took the volume while this one, which still has it mounted, was away.
    pub fn takeover(&self, key: &Key) -> Result<Option<Error>> {
        let (own, others): (Vec<_>, Vec<_>) = self.on(key)?.into_iter().partition(|claim| claim.node == self.0.node);
        let has_room = own.iter().any(|claim| claim.tenure != Tenure::Unknown);
        let holder = others.into_iter().find(|claim| claim.tenure == Tenure::Sole && !has_room);
        Ok(holder.map(|claim| Error::TakenOver { id: key.to_string(), holder: claim.node }))
    }

    pub fn remove_those_of(&self, node: &NodeLabel, key: &Key) -> Result<()> {
        // The folder stays: without the volume's lock, another node may be about to write in it.
        Ok(self.on(key)?.iter().filter(|claim| claim.node == *node).try_for_each(|claim| files::remove(&claim.file))?)
    }

    /// Removes this node's claims whose mounts are gone. The last ones stay while one of the volume's `mounts` here is
    /// claimed by nobody, as a bind mount of a subfolder is not. Says whether all stale claims went.
    pub fn prune(&self, key: &Key, mounts: &[PathBuf], is_mounted: impl Fn(&Path) -> Result<bool>) -> Result<bool> {
        let (mut claimed, mut own_are_live) = (Vec::new(), Vec::new());
        for claim in self.on(key)? {
            let point = claim.mount_point()?;
            if claim.node == self.0.node {
                own_are_live.push(is_mounted(&point)?);
            }
            claimed.push(point);
        }
        let are_last = !own_are_live.is_empty() && !own_are_live.contains(&true);
        if are_last && mounts.iter().any(|point| !claimed.contains(point)) {
            return Ok(false);
        }
        self.remove_if(key, |claim| Ok(claim.node == self.0.node && !is_mounted(&claim.mount_point()?)?))?;
        Ok(true)
    }

    /// Stops the forgotten nodes from mounting, should one return while its claims are being ignored.
    pub fn post_notices(&self) -> Result<()> {
        for notice in self.0.forgotten.iter().map(|node| self.notice(node)) {
            if !files::exists(&notice)? {
                files::write(&notice, b"")?;
                files::sync_parent(&notice)?;
            }
        }
        Ok(())
    }

    fn notice(&self, node: &NodeLabel) -> PathBuf {
        forgotten::notice(&self.0.path, node)
    }

    fn remove_if(&self, key: &Key, is_void: impl Fn(&Claim) -> Result<bool>) -> Result<()> {
        for claim in self.on(key)? {
            if is_void(&claim)? {
                files::remove(&claim.file)?;
            }
        }
        // This fails, rightly, while other claims remain.
        let _ = std::fs::remove_dir(self.folder(key));
        Ok(())
    }

    /// The claims of forgotten nodes go, or they would count again once the nodes were off the list.
    fn in_force(&self, key: &Key) -> Result<Vec<Claim>> {
        self.post_notices()?;
        self.remove_if(key, |claim| self.0.is_forgotten(&claim.node))?;
        self.on(key)
    }

    /// Where the volume is mounted, as far as this process cannot see for itself.
    pub fn of_others(&self, key: &Key) -> Result<Option<String>> {
        let is_in_sight = |claim: &Claim| self.0.serves_node() && claim.node == self.0.node;
        self.in_force(key)?.iter().find(|claim| !is_in_sight(claim)).map(Claim::describe).transpose()
    }

    /// The volumes that the node has claims on.
    pub fn keys_of(&self, node: &NodeLabel) -> Result<Vec<Key>> {
        let mut keys = Vec::new();
        for key in names_if_any(&self.0.path.join(CLAIMS))?.iter().filter_map(|name| Key::parse(Shelf::Volumes, name)) {
            if self.on(&key)?.iter().any(|claim| claim.node == *node) {
                keys.push(key);
            }
        }
        Ok(keys)
    }

    fn on(&self, key: &Key) -> Result<Vec<Claim>> {
        let folder = self.folder(key);
        files::revalidate(&self.0.path);
        files::revalidate(&self.0.path.join(CLAIMS));
        let claim = |name: &String| {
            let tenure = Tenure::ALL.into_iter().find(|tenure| name.ends_with(tenure.suffix()))?;
            Some(Claim { node: NodeLabel::parse(name.split_once('@')?.0)?, tenure, file: folder.join(name) })
        };
        Ok(names_if_any(&folder)?.iter().filter_map(claim).collect())
    }

    fn folder(&self, key: &Key) -> PathBuf {
        self.0.path.join(CLAIMS).join(key.to_string())
    }
}

/// The path alone would not do: an orchestrator stages a volume at the same path on every node.
fn mount_digest(point: &Path) -> String {
    digest(&format!("{} {}", machine::mount_view(), point.display()))
}

pub fn names_if_any(folder: &Path) -> Result<Vec<String>> {
    match files::names_in(folder) {
        Err(error) if error.errno() == Some(rustix::io::Errno::NOENT) => Ok(Vec::new()),
        other => Ok(other?),
    }
}
