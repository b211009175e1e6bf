//! The rules for a pool that several nodes use.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use super::{Claims, Locks, Presence};
use crate::backend::pool::{Key, Lock, Scope};
use crate::host::lock::Sharing;
use crate::host::mount::{self, Mount, MountTable};
use crate::host::{Context, privileges};
use crate::volume::{Error, NodeLabel, Result};

pub struct AllNodes {
    pub path: PathBuf,
    pub claims: Claims,
    pub locks: Locks,
    /// `None` in a process that mounts nothing. That one takes no claim for its own, so its node id matters little.
    pub presence: Option<Presence>,
}

impl AllNodes {
    /// Fails while another machine has this node's id. Each would take the other's claims for stale ones of its own.
    pub fn check_node_id(&self, pool: &File) -> Result<()> {
        let has_claims = || Ok(!self.claims.keys_of(&self.claims.0.node)?.is_empty());
        self.presence.as_ref().map_or(Ok(()), |presence| presence.ensure(pool, has_claims))
    }

    /// A pool made in a bare mount point would be this node's alone, and nobody would notice. So one is made unasked
    /// only where something has plainly been mounted for it.
    fn is_plainly_mounted(&self) -> Result<bool> {
        let Some(existing) = self.path.ancestors().find(|path| path.exists()) else { return Ok(false) };
        let folder = File::open(existing).doing(|| format!("open {existing:?}"))?;
        let holder = Mount::holding(folder.as_fd())?;
        let real = existing.canonicalize().doing(|| format!("resolve {existing:?}"))?;
        let is_mount_point = existing == self.path && mount::at(&real)?.is_some();
        // In a container any folder of the host is a mount point, the bare one too.
        // So is a folder that systemd has bound onto itself for a service.
        let is_bound_onto_itself = MountTable::own()?.covered_by(&holder).as_ref() == Some(&holder.root);
        let is_deliberate =
            holder.root.path() == Path::new("/") || !privileges::is_in_container() && !is_bound_onto_itself;
        Ok(holder.is_networked() || is_mount_point && is_deliberate)
    }
}

impl Scope for AllNodes {
    fn owner(&self) -> Option<&NodeLabel> {
        None
    }

    fn serves_node(&self) -> bool {
        self.claims.0.serves_node()
    }

    fn expects_another_pool(&self, found: Option<&str>) -> Result<bool> {
        Ok(found.is_none() && !self.is_plainly_mounted()?)
    }

    /// A node clears its locks later, once it knows that they are not another machine's.
    fn note_pool(&self, _: &str) {
        if !self.serves_node()
            && let Err(error) = self.locks.clear_abandoned()
        {
            tracing::warn!(%error, "cannot clear the locks that an earlier process left");
        }
    }

    fn try_lock(&self, pool: &File, key: &Key, sharing: Sharing) -> Result<Option<Lock>> {
        if *key != Key::of_marker() {
            self.check_node_id(pool)?;
        }
        self.locks.try_take(pool, key, sharing)
    }

    fn check_images_are_safe(&self) -> Result<()> {
        let pool = File::open(&self.path).doing(|| format!("open {:?}", self.path))?;
        if self.locks.kernel_locks_work(&pool)? { Ok(()) } else { Err(Error::NoLocks(self.path.clone())) }
    }

    fn conflicts(&self, pool: &File) -> Result<Option<Vec<Error>>> {
        if !self.serves_node() {
            return Ok(None);
        }
        if let Err(error) = self.check_node_id(pool) {
            return Ok(Some(vec![error]));
        }
        let keys = self.claims.keys_of(&self.claims.0.node)?;
        keys.iter().filter_map(|key| self.claims.takeover(key).transpose()).collect::<Result<_>>().map(Some)
    }

    fn use_elsewhere(&self, key: &Key) -> Result<Option<String>> {
        self.claims.of_others(key)
    }
}
