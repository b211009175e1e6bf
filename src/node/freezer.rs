//! Freezes a volume's filesystem for a copy or a backup, so that a kill cannot leave it frozen.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::host::filesystem::{self, FsType};
use crate::host::mount::Detached;
use crate::host::{BlockDevice, Context, Guardian, Namespace, files};
use crate::volume::Result;

/// Work that takes no longer than this is not worth doing ahead of a freeze.
const BRIEF: Duration = Duration::from_millis(10);

/// Whether a filesystem is sure to stand still for the whole of a copy.
#[derive(PartialEq)]
pub enum Freeze {
    Certain,
    /// Someone else froze it, such as a backup tool's hook, or no writable filesystem was found to freeze.
    Uncertain,
}

pub struct Freezer<'a> {
    pub device: &'a BlockDevice,
    pub namespace: &'a Namespace,
    /// This file exists during the freeze, and tells the next start what to thaw.
    pub mark: &'a Path,
    pub node: &'a str,
}

impl Freezer<'_> {
    /// `prepare` does what it can of the copy while writers still run, and may be called several times.
    pub fn while_frozen(
        &self,
        prepare: impl Fn() -> Result<()>,
        copy: impl FnOnce(Freeze) -> Result<()>,
    ) -> Result<()> {
        let Self { device, namespace, mark, node } = self;
        let Some(root) = writable_root(device, namespace)? else {
            device.flush()?;
            return copy(Freeze::Uncertain);
        };
        work_ahead(&root, prepare)?;
        // No fsync: a freeze does not outlast the kernel.
        fs::write(mark, node).doing(|| format!("create {mark:?}"))?;
        let guardian = Guardian::to_thaw(&root)?;
        if let Err(error) = filesystem::freeze(&root) {
            drop(guardian);
            files::remove(mark)?;
            return if error.errno() == Some(Errno::BUSY) { copy(Freeze::Uncertain) } else { Err(error.into()) };
        }
        let copied = copy(Freeze::Certain);
        filesystem::thaw(&root)?;
        drop(guardian);
        files::remove(mark)?;
        copied
    }
}

/// Shortens a freeze by flushing and preparing before it. Each round leaves only what was written during it, so rounds
/// go on while they get much shorter.
fn work_ahead(root: &File, prepare: impl Fn() -> Result<()>) -> Result<()> {
    let mut previous = Duration::MAX;
    loop {
        let start = Instant::now();
        // A failed write is reported only once, so the freeze might not hear of it.
        match files::sync_filesystem(root) {
            Err(error) if error.errno() == Some(Errno::ROFS) => {}
            other => other?,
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
pub fn writable_root(device: &BlockDevice, namespace: &Namespace) -> Result<Option<File>> {
    let (true, Some(kind)) = (device.is_held_exclusively()?, FsType::detect(device.file())?) else { return Ok(None) };
    match Detached::once_more(device, kind, &namespace.mounts_covering(|mount| mount.shows_device(device.name()))?) {
        // The kernel will not add a writable mount to a filesystem that has turned read-only.
        Err(error) if error.errno() == Some(Errno::BUSY) => Ok(None),
        other => Ok(Some(other?.open_root()?)),
    }
}
