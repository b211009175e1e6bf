//! Which nodes have a volume mounted, since no node sees another's mount table.
//!
//! `claims/<key>/<node>@<digest>` holds the path of one mount. It is written before the mount and removed after it,
//! under the volume's lock, and by its own node unless that is forgotten. So a claim may outlive its mount, and never
//! the reverse.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Settings;
use crate::backend::pool::{Key, Shelf, forgotten};
use crate::host::files;
use crate::volume::{Error, FORGET, NodeLabel, Result, digest};

pub const CLAIMS: &str = "claims";

pub struct Claims(pub Arc<Settings>);

struct Claim {
    node: NodeLabel,
    file: PathBuf,
}

impl Claim {
    fn mount_point(&self) -> Result<PathBuf> {
        Ok(OsString::from_vec(files::read(&self.file)?.unwrap_or_default()).into())
    }
}

impl Claims {
    /// Goes through the open `pool`, so that the claim cannot land beneath a filesystem that was unmounted meanwhile.
    pub fn add(&self, pool: &File, key: &Key, mount_point: &Path) -> Result<()> {
        if files::exists(&self.notice(&self.0.node))? {
            return Err(Error::Forgotten(self.0.node.clone()));
        }
        let claims = files::path_through(pool).join(CLAIMS);
        let folder = claims.join(key.to_string());
        files::make_private_folder(&claims)?;
        files::make_private_folder(&folder)?;
        let name = format!("{}@{}", self.0.node, digest(&mount_point.to_string_lossy()));
        files::write(&folder.join(name), mount_point.as_os_str().as_bytes())?;
        files::sync(&folder)?;
        Ok(files::sync_parent(&folder)?)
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

    /// Where the volume is mounted, as far as this process cannot see for itself. The claims of forgotten nodes go,
    /// or they would count again once the nodes were off the list.
    pub fn of_others(&self, key: &Key) -> Result<Option<String>> {
        let Settings { node: own, serves_node, .. } = &*self.0;
        self.post_notices()?;
        self.remove_if(key, |claim| self.0.is_forgotten(&claim.node))?;
        let counts = |node: &NodeLabel| !(*serves_node && node == own);
        let Some(claim) = self.on(key)?.into_iter().find(|claim| counts(&claim.node)) else { return Ok(None) };
        let (path, node) = (claim.mount_point()?, claim.node);
        Ok(Some(format!("on node {node} at {path:?} (if {node} is gone for good, {FORGET})")))
    }

    /// The volumes that this node has claims on.
    pub fn own_keys(&self) -> Result<Vec<Key>> {
        let mut keys = Vec::new();
        for key in names_if_any(&self.0.path.join(CLAIMS))?.iter().filter_map(|name| Key::parse(Shelf::Volumes, name)) {
            if self.on(&key)?.iter().any(|claim| claim.node == self.0.node) {
                keys.push(key);
            }
        }
        Ok(keys)
    }

    fn on(&self, key: &Key) -> Result<Vec<Claim>> {
        let folder = self.folder(key);
        files::revalidate(&self.0.path);
        files::revalidate(&self.0.path.join(CLAIMS));
        let claim =
            |name: &String| Some(Claim { node: NodeLabel::parse(name.split_once('@')?.0)?, file: folder.join(name) });
        Ok(names_if_any(&folder)?.iter().filter_map(claim).collect())
    }

    fn folder(&self, key: &Key) -> PathBuf {
        self.0.path.join(CLAIMS).join(key.to_string())
    }
}

pub fn names_if_any(folder: &Path) -> Result<Vec<String>> {
    match files::names_in(folder) {
        Err(error) if error.errno() == Some(rustix::io::Errno::NOENT) => Ok(Vec::new()),
        other => Ok(other?),
    }
}
