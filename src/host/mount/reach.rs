//! Proof that a mount is visible to the process that asked for it.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, Statx, StatxAttributes, StatxFlags};
use rustix::mount::MountPropagationFlags;
use rustix::process::Pid;

use super::{CACHED_ONLY, Mount, MountTable};
use crate::host::{Context, Result};

/// Whether the mount at `target` has reached `caller`, which is `None` when it runs outside our PID namespace.
pub fn reaches(caller: Option<Pid>, target: &Path) -> Result<bool> {
    let Some(mount) = super::at(target)? else { return Ok(false) };
    if let Some(caller) = caller {
        if let Some(verdict) = seen_at_same_path(caller, target)? {
            return Ok(verdict);
        }
        if let Ok(theirs) = MountTable::of(caller) {
            return seen_at_another_path(&theirs, &mount);
        }
    }
    has_peer_outside(&mount)
}

/// `None` when the caller has no such parent folder: Nomad, for one, sends paths that exist only in the container.
fn seen_at_same_path(caller: Pid, target: &Path) -> Result<Option<bool>> {
    let (Some(parent), Some(name)) = (target.parent(), target.file_name()) else { return Ok(Some(false)) };
    let Ok(root) = File::open(format!("/proc/{}/root", caller.as_raw_pid())) else { return Ok(None) };
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let Ok(parent) = rustix::fs::openat2(root.as_fd(), parent, flags, Mode::empty(), ResolveFlags::IN_ROOT) else {
        return Ok(None);
    };
    let ours = rustix::fs::statx(CWD, target, CACHED_ONLY, StatxFlags::INO).doing(|| format!("stat {target:?}"))?;
    let identity = |status: &Statx| (status.stx_dev_major, status.stx_dev_minor, status.stx_ino);
    Ok(Some(rustix::fs::statx(parent, name, CACHED_ONLY, StatxFlags::INO).is_ok_and(|theirs| {
        theirs.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) && identity(&theirs) == identity(&ours)
    })))
}

fn seen_at_another_path(theirs: &MountTable, mount: &Mount) -> Result<bool> {
    let covered = MountTable::covering(|other| other.id == mount.id)?.covered_by(mount);
    Ok(covered.is_some() && theirs.iter().any(|copy| copy.root == mount.root && theirs.covered_by(copy) == covered))
}

/// The `shared` tag alone proves nothing, because a container's mounts can be shared with nobody. But a mount that
/// leaves its peer group becomes that group's slave only if a member remains (see mount_namespaces(7)). So this makes
/// every member in this namespace leave. If the group survives, it has a member outside. Unmounting still propagates,
/// as that depends on the parent mount.
fn has_peer_outside(mount: &Mount) -> Result<bool> {
    let Some(group) = mount.peers.or(mount.master) else { return Ok(false) };
    // A mount never joins an existing group later, so only this mount's cached group can be out of date.
    let members = || MountTable::covering(|other| other.peers == Some(group) || other.id == mount.id);
    for member in members()?.iter().filter(|other| other.peers == Some(group)) {
        if super::at(&member.point)?.is_some_and(|top| top.id == member.id) {
            rustix::mount::mount_change(&member.point, MountPropagationFlags::DOWNSTREAM)
                .doing(|| format!("test the propagation of {:?}", member.point))?;
        }
    }
    let table = members()?;
    let group_remains = table.get(mount.id).is_some_and(|mount| mount.master == Some(group));
    Ok(group_remains && table.iter().all(|other| other.peers != Some(group)))
}
