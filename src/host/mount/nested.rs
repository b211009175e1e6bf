//! Taking away the mounts that a workload made inside a volume, without touching what they show.

use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::mount::{MountPropagationFlags, UnmountFlags};

use super::{Mount, MountTable};
use crate::host::{Context, Result, path_through};

/// Detaches every mount inside the one at `path`. Whoever has a file open in one can go on using it.
pub fn detach_all_inside(path: &Path) -> Result<()> {
    let Some(outer) = super::at(path)? else { return Ok(()) };
    let table = MountTable::own()?;
    let mut inner: Vec<_> = children(&table, &outer).collect();
    // A bind mount can be a peer of its source, so unmounting what is inside it would unmount that in the source too.
    // Without propagation, other namespaces keep their copies until the mount point is removed.
    if inner.iter().any(|mount| children(&table, mount).next().is_some()) {
        rustix::mount::mount_change(path, MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
            .doing(|| format!("stop the propagation of {path:?}"))?;
    }
    // A mount nearer the top may hide a deeper one.
    inner.sort_by_key(|mount| &mount.point);
    for mount in inner {
        let stacked = |below: &&Mount| children(&table, below).find(|above| above.point == below.point);
        std::iter::successors(Some(mount), stacked).try_for_each(|layer| detach(&layer.point))?;
        tracing::warn!(path = ?mount.point, "detached a mount that was made inside a volume");
    }
    Ok(())
}

fn children<'a>(table: &'a MountTable, parent: &Mount) -> impl Iterator<Item = &'a Mount> + use<'a> {
    let parent = parent.id;
    table.iter().filter(move |mount| mount.parent == parent && mount.id != parent)
}

/// The folders on the way belong to a workload, which could swap one for a symlink that leads out of the volume.
fn detach(point: &Path) -> Result<()> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat2(CWD, point, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
        .and_then(|place| rustix::mount::unmount(path_through(&place), UnmountFlags::DETACH))
        .doing(|| format!("unmount {point:?}, which is inside a volume"))
}
