//! What differs between a pool of one node and a pool of all.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use super::open::LOCKS;
use super::{Key, Pool};
use crate::host::lock::{ByteLock, Sharing};
use crate::host::{Context, files};
use crate::volume::{Absence, AccessMode, Error, NodeLabel, Result, VolumeId};

/// Whoever can read the lock file can take a shared lock in it, and so stall every change.
pub(super) const OWNER_ONLY: u32 = 0o600;

/// Held until it is dropped.
pub type Lock = Box<dyn Send>;

pub trait Scope: Send + Sync {
    /// The one node that can use the pool, which its ids then name.
    fn owner(&self) -> Option<&NodeLabel>;

    /// Whether this process is the one that mounts volumes on this node.
    fn serves_node(&self) -> bool;

    /// Whether the pool with the id `found`, or the lack of one, is a sign that the right disk is not mounted.
    fn expects_another_pool(&self, found: Option<&str>) -> Result<bool>;

    /// Called when this process first opens the pool, under the marker's lock.
    fn on_open(&self, pool: &File, id: &str) -> Result<()>;

    /// Fails while another machine has this node's id.
    fn check_node_id(&self, _pool: &File) -> Result<()> {
        Ok(())
    }

    /// Whether this name at the top of the pool is one of the scope's own.
    fn keeps_files_in(&self, _name: &str) -> bool {
        false
    }

    /// Excludes every thread of every process that uses the pool. `None` when one of them holds the lock.
    /// It goes through the open `pool`, so that no lock file lands beneath a filesystem that was unmounted meanwhile.
    fn try_lock(&self, pool: &File, key: &Key, sharing: Sharing) -> Result<Option<Lock>>;

    /// Fails if nothing would stop a second writer of an image.
    fn check_images_are_safe(&self) -> Result<()> {
        Ok(())
    }

    /// Called, under the volume's lock, before each mount of it. See
    /// [`NodeBackend::announce_mount`](crate::volume::NodeBackend::announce_mount).
    fn note_mount(&self, pool: &Pool, key: &Key, point: &Path, mode: AccessMode, for_writer: bool) -> Result<()>;

    /// Called after a mount of the volume has ended or failed. Others may remain. It must call
    /// [`Pool::release_devices`], and must return even if the pool's filesystem hangs.
    fn note_unmount(self: Arc<Self>, pool: &Pool, key: Key) -> Result<()>;

    /// The error to report, if another node has taken over a volume that is still mounted on this one.
    fn takeover(&self, _key: &Key) -> Result<Option<Error>> {
        Ok(None)
    }

    /// See [`Members::release`](crate::volume::Members::release).
    fn release_node(&self, _pool: &Pool, _node: &NodeLabel, _absence: Absence) -> Result<Vec<VolumeId>> {
        Err(Error::NothingToRelease)
    }

    /// Where this node and another both use a node id or a volume that is meant for one. `None` if that cannot happen.
    fn conflicts(&self, _pool: &File) -> Result<Option<Vec<Error>>> {
        Ok(None)
    }

    /// Where the volume is mounted out of this process's sight.
    fn use_elsewhere(&self, key: &Key) -> Result<Option<String>>;
}

pub fn try_kernel_lock(pool: &File, key: &Key, sharing: Sharing) -> Result<Option<Lock>> {
    let path = files::path_through(pool).join(LOCKS);
    let file = File::options().read(true).write(true).create(true).truncate(false).mode(OWNER_ONLY).open(&path);
    let file = file.doing(|| format!("open {path:?}"))?;
    let lock = ByteLock::try_take(file, key.lock_offset(), sharing)?;
    Ok(lock.map(|lock| Box::new(lock) as Lock))
}
