//! Freezing an image's filesystem for a copy, and thawing one that a kill left frozen.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::host::filesystem::{self, FsType};
use crate::host::lock::Sharing;
use crate::host::mount::Detached;
use crate::host::{BlockDevice, Context, Guardian, Namespace, files};
use crate::pool::open::FROZEN;
use crate::pool::{Key, OpenPool};
use crate::volume::Result;

/// Work that takes no longer than this is not worth doing ahead of a freeze.
const BRIEF: Duration = Duration::from_millis(10);

/// Whether a filesystem is sure to stand still for the whole of a copy.
pub enum Freeze {
    Certain,
    /// Someone else froze it, such as a backup tool's hook, or no writable filesystem was found to freeze.
    Uncertain,
}

impl OpenPool<'_> {
    /// `prepare` does what it can of the copy while writers still run, and may be called several times.
    pub(super) fn while_frozen(
        &self,
        key: &Key,
        device: &BlockDevice,
        prepare: impl Fn() -> Result<()>,
        copy: impl FnOnce(Freeze) -> Result<()>,
    ) -> Result<()> {
        self.thaw_if_left_frozen(key)?;
        let Some(root) = writable_root(device, &self.pool.namespace)? else {
            device.flush()?;
            return copy(Freeze::Uncertain);
        };
        work_ahead(&root, prepare)?;
        // No fsync: a freeze does not outlast the kernel.
        let mark = self.freeze_mark(key);
        fs::write(&mark, self.pool.node().as_str()).doing(|| format!("create {mark:?}"))?;
        let guardian = Guardian::to_thaw(&root)?;
        if let Err(error) = filesystem::freeze(&root) {
            drop(guardian);
            files::remove(&mark)?;
            return if error.errno() == Some(Errno::BUSY) { copy(Freeze::Uncertain) } else { Err(error.into()) };
        }
        let copied = copy(Freeze::Certain);
        filesystem::thaw(&root)?;
        drop(guardian);
        files::remove(&mark)?;
        copied
    }

    pub(super) fn thaw_all(&self) -> Result<()> {
        let keys = files::names_in(&self.join(FROZEN))?.into_iter().filter_map(|name| Key::of_volume(&name));
        let thaw = |key: Key| {
            if !self.was_frozen_here(&key)? {
                return Ok(());
            }
            let thawed = self.lock(&key, Sharing::Exclusive).and_then(|_lock| self.thaw_if_left_frozen(&key));
            thawed.inspect_err(|error| tracing::error!(volume = self.pool.id(&key), %error, "cannot thaw a volume; run fsfreeze -u on it"))
        };
        // One volume's failure does not keep the others frozen, and has the recovery tried again.
        keys.map(thaw).fold(Ok(()), Result::and)
    }

    /// The caller holds the key's lock, so no copy is running.
    pub(super) fn thaw_if_left_frozen(&self, key: &Key) -> Result<()> {
        let mark = self.freeze_mark(key);
        if !self.was_frozen_here(key)? {
            return Ok(());
        }
        if let Some(devices) = self.devices(key)?
            && let Some(root) = writable_root(devices.top(), &self.pool.namespace)?
        {
            filesystem::thaw(&root)?;
            tracing::warn!(volume = self.pool.id(key), "thawed a volume that an interrupted copy left frozen");
        }
        Ok(files::remove(&mark)?)
    }

    /// The mark names the node that froze the volume, since only that node can thaw it.
    fn was_frozen_here(&self, key: &Key) -> Result<bool> {
        let node = files::read(&self.freeze_mark(key))?;
        Ok(node.is_some_and(|node| node.is_empty() || node == self.pool.node().as_str().as_bytes()))
    }

    fn freeze_mark(&self, key: &Key) -> PathBuf {
        self.join(FROZEN).join(key.to_string())
    }
}

/// Shortens a freeze by flushing and preparing before it. Each round leaves only what was written during it, so rounds
/// go on while they get much shorter.
fn work_ahead(root: &File, prepare: impl Fn() -> Result<()>) -> Result<()> {
    let mut previous = Duration::MAX;
    loop {
        let start = Instant::now();
        // A failed write is reported only once, so the freeze might not hear of it.
        match rustix::fs::syncfs(root) {
            Err(Errno::ROFS) => {}
            other => other.doing(|| "flush the volume's filesystem".into())?,
        }
        prepare()?;
        let took = start.elapsed();
        if took < BRIEF || took > previous / 4 * 3 {
            return Ok(());
        }
        previous = took;
    }
}

/// The root of the device's filesystem, if that is mounted for writing. It is reached by a mount of our own, since
/// the others may all be in other namespaces.
fn writable_root(device: &BlockDevice, namespace: &Namespace) -> Result<Option<File>> {
    let (true, Some(kind)) = (device.is_held_exclusively()?, FsType::detect(device.file())?) else { return Ok(None) };
    match Detached::once_more(device, kind, &namespace.mounts_covering(|mount| mount.shows_device(device.name()))?) {
        // The kernel will not add a writable mount to a filesystem that has turned read-only.
        Err(error) if error.errno() == Some(Errno::BUSY) => Ok(None),
        other => Ok(Some(other?.open_root()?)),
    }
}
