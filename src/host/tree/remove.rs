//! Removing a tree, however deep, without reaching beyond it.

use std::ffi::OsStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::thread;

use rustix::fs::{self, Access, AtFlags, IFlags, Mode, Uid};
use rustix::io::Errno;

use super::entry::{Entry, unless_gone};
use super::walk::{Step, Walk};
use crate::host::{Context, Progress, Result, filesystem, path_through};

/// One pass is enough unless something is still adding or moving entries.
const PASSES: usize = 8;

/// Removes `name` and everything below it. It is no error if it is missing, or if another thread is removing it too.
///
/// Modes and flags that forbid the removal are changed, but not those of `parent`. A mount point is an error.
/// `progress` counts the entries below `name`.
pub fn remove(parent: BorrowedFd, name: &OsStr, progress: &Progress) -> Result<()> {
    let removing = || format!("remove {name:?}");
    if Path::new(name).file_name() != Some(name) {
        return Err(io::Error::other("it is not the name of one entry")).doing(removing);
    }
    for _ in 0..PASSES {
        let Some(top) = unless_gone(Entry::open(parent, name)).doing(removing)? else { return Ok(()) };
        if !top.shares_mount_with(&Entry::open(parent, ".").doing(removing)?) {
            return Err(mount_point()).doing(removing);
        }
        unprotect(&top);
        let flags = if top.is_directory() {
            empty(Walk::new(top).doing(removing)?, name.as_ref(), progress)?;
            AtFlags::REMOVEDIR
        } else {
            // NFS only renames a file that is held.
            drop(top);
            AtFlags::empty()
        };
        match fs::unlinkat(parent, name, flags) {
            Err(Errno::NOTEMPTY) => {}
            result => return unless_gone(result).map(drop).doing(removing),
        }
    }
    Err(io::Error::other("something keeps writing to it; stop that, then retry")).doing(removing)
}

fn empty(mut walk: Walk, top: &Path, progress: &Progress) -> Result<()> {
    while let Some(step) = walk.step().doing(|| format!("list {:?}", top.join(walk.describe("."))))? {
        let (result, name) = match step {
            Step::Found(name) => (progress.advance(1).and_then(|()| unlink_or_enter(&mut walk, &name)), name),
            Step::Left(name) => (unlink(&walk, &name, AtFlags::REMOVEDIR), name),
        };
        result.doing(|| format!("remove {:?}", top.join(walk.describe(&name))))?;
        // The kernel frees a file's blocks after it has unlocked the folder, and may wait for the disk to discard them.
        // Threads overlap those waits. Whatever they cannot remove is left to the steps above.
        walk.skip_handled(|folder, name| {
            !progress.is_cancelled()
                && fs::unlinkat(folder, name, AtFlags::empty()).is_ok()
                && progress.advance(1).is_ok()
        });
    }
    Ok(())
}

fn unlink_or_enter(walk: &mut Walk, name: &OsStr) -> io::Result<()> {
    if fs::unlinkat(walk.directory(), name, AtFlags::empty()).is_ok() {
        return Ok(());
    }
    let Some(entry) = walk.open(name)? else { return Ok(()) };
    if walk.is_mount_point(&entry) {
        return Err(mount_point());
    }
    unprotect(&entry);
    if entry.is_directory() {
        Ok(walk.enter(name, entry)?)
    } else {
        drop(entry);
        unlink(walk, name, AtFlags::empty())
    }
}

fn unlink(walk: &Walk, name: &OsStr, flags: AtFlags) -> io::Result<()> {
    match fs::unlinkat(walk.directory(), name, flags) {
        // What was replaced or refilled meanwhile is left for the next pass.
        Err(Errno::NOENT | Errno::NOTEMPTY | Errno::NOTDIR | Errno::ISDIR) => Ok(()),
        result => Ok(result?),
    }
}

/// Clears whatever forbids removal. If that fails, the removal that follows reports it.
fn unprotect(entry: &Entry) {
    if entry.is_directory() && entry.stat.stx_ino == filesystem::SUBVOLUME_INODE {
        let _ = entry.read().map(filesystem::make_subvolume_writable);
    }
    if entry.stat.stx_attributes.intersects(fs::StatxAttributes::IMMUTABLE | fs::StatxAttributes::APPEND) {
        let _ = entry.read().and_then(|inode| {
            let flags = fs::ioctl_getflags(&inode)?;
            fs::ioctl_setflags(&inode, flags.difference(IFlags::IMMUTABLE | IFlags::APPEND))
        });
    }
    if entry.is_directory() {
        make_accessible(entry);
    }
}

/// A file server may give root no special rights: NFS with `root_squash` treats it as `nobody`. But the owner of a
/// folder can always change its mode.
fn make_accessible(directory: &Entry) {
    let path = path_through(&directory.handle);
    let everything = Access::READ_OK | Access::WRITE_OK | Access::EXEC_OK;
    let has_access = || fs::accessat(fs::CWD, &path, everything, AtFlags::empty()) != Err(Errno::ACCESS);
    let mode = directory.mode();
    let is_plain = mode.contains(Mode::RWXU) && !mode.contains(Mode::SVTX);
    // On SMB, neither the mode nor `has_access` shows that a folder is read-only, so the mode is always set.
    let is_changed = fs::chmod(&path, mode.union(Mode::RWXU).difference(Mode::SVTX)).is_ok();
    if (is_plain || is_changed) && has_access() {
        return;
    }
    // Only this thread becomes the owner, and it ends here.
    let as_owner = || {
        rustix::thread::set_thread_res_uid(None, Uid::from_raw(directory.stat.stx_uid), None)?;
        fs::chmod(&path, Mode::RWXU | Mode::RWXG | Mode::RWXO)
    };
    thread::scope(|scope| drop(thread::Builder::new().spawn_scoped(scope, as_owner)));
}

fn mount_point() -> io::Error {
    io::Error::new(io::ErrorKind::ResourceBusy, "something is mounted there; unmount it, then retry")
}
