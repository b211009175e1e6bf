//! What differs between a pool of one node and a pool of all.

use std::fs::{File, Permissions};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};

use super::Key;
use super::root::LOCKS;
use crate::host::lock::{ByteLock, Sharing};
use crate::host::{Context, files};
use crate::volume::{Error, NodeLabel, Result};

/// Whoever can read the lock file can take a shared lock in it, and so stall every change.
const OWNER_ONLY: u32 = 0o600;

/// Held until it is dropped.
pub type Lock = Box<dyn Send>;

pub trait Scope: Send + Sync {
    /// The one node that can use the pool, which its ids then name.
    fn owner(&self) -> Option<&NodeLabel>;

    /// Whether this process is the one that mounts volumes on this node.
    fn serves_node(&self) -> bool;

    /// Whether the pool with the id `found`, or the lack of one, is a sign that the right disk is not mounted.
    fn expects_another_pool(&self, found: Option<&str>) -> Result<bool>;

    fn note_pool(&self, id: &str);

    /// Excludes every thread of every process that uses the pool. `None` when one of them holds the lock.
    /// It goes through the open `pool`, so that no lock file lands beneath a filesystem that was unmounted meanwhile.
    fn try_lock(&self, pool: &File, key: &Key, sharing: Sharing) -> Result<Option<Lock>>;

    /// Fails if nothing would stop a second writer of an image.
    fn check_images_are_safe(&self) -> Result<()>;

    /// Called, under the volume's lock, before each mount of it.
    fn note_mount(&self, _key: &Key) -> Result<()> {
        Ok(())
    }

    /// Called after a mount of the volume has ended or failed. Others may remain.
    fn note_unmount(&self, _key: &Key) {}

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
    // As the pool is opened, for a file that is already there. Not every filesystem keeps modes.
    if *key == Key::of_marker() {
        let _ = file.set_permissions(Permissions::from_mode(OWNER_ONLY));
    }
    let lock = ByteLock::try_take(file, key.lock_offset(), sharing)?;
    Ok(lock.map(|lock| Box::new(lock) as Lock))
}
