//! Freezing and thawing a filesystem, and finding one that someone else has left frozen.
//!
//! The kernel does not say who froze a filesystem. So stowage marks its own freeze with a lock on the root folder,
//! which every thread and process can see and which ends with its holder.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use linux_raw_sys::ioctl::{FIFREEZE, FITHAW};
use rustix::fs::{Dir, IFlags};
use rustix::io::Errno;

use super::{FsType, btrfs, ext4, xfs};
use crate::host::{BlockDevice, Context, Result, checked, ioctl, wait_briefly};

/// Flushes a filesystem and holds its writers until [`thaw`] is given the same `root`. The freeze outlives this
/// process.
pub fn freeze(root: &File) -> Result<()> {
    Mark::Freezing.set(root)?;
    let frozen = wait_briefly(|| Ok(!Mark::Thawing.is_set_by_another(root)?))
        .and_then(|_| ioctl::plain(root, FIFREEZE).doing(|| "freeze the volume's filesystem".into()));
    frozen.map(drop).inspect_err(|_| Mark::Freezing.clear(root))
}

/// Does nothing to a filesystem that is not frozen.
pub fn thaw(root: &File) -> Result<()> {
    thaw_if_frozen(root).map(|_| Mark::Freezing.clear(root))
}

/// Ends any freeze but one that [`freeze`] holds, since a copy relies on that. Returns whether there was one.
pub fn thaw_unless_copying(root: &File) -> Result<bool> {
    // Each side sets its own mark before it looks for the other's, so no freeze can slip in before the thaw.
    Mark::Thawing.set(root)?;
    let thawed = Mark::Freezing.is_set_by_another(root).and_then(|is_own| Ok(!is_own && thaw_if_frozen(root)?));
    Mark::Thawing.clear(root);
    thawed
}

fn thaw_if_frozen(root: &File) -> Result<bool> {
    if btrfs::holds(root) && btrfs::thaw_in_child(root) {
        return Ok(true);
    }
    match ioctl::plain(root, FITHAW) {
        Err(Errno::INVAL) => Ok(false),
        other => other.map(|_| true).doing(|| "thaw the volume's filesystem".into()),
    }
}

/// Whether someone other than stowage has a writable filesystem frozen, and keeps it so for a moment. `root` must be
/// on a writable mount with strict access times.
///
/// No call asks the kernel this, a trial freeze would stop the workload, and a trial write would hang past any signal.
/// But a read updates the access time only if the filesystem is not frozen, and does not wait if it is. That update is
/// a write, so ext4 and xfs are first asked for a sign that costs none.
pub fn is_left_frozen(kind: FsType, device: &BlockDevice, root: &File) -> Result<bool> {
    let is_plainly_thawed = || match kind {
        // A freeze empties the journal, and says so in the superblock.
        FsType::Ext4 => ext4::needs_replay(device),
        FsType::Xfs => xfs::has_reserve(root),
        FsType::Btrfs => Ok(false),
    };
    let action = || "test whether the volume is frozen".to_owned();
    if is_plainly_thawed()? || rustix::fs::ioctl_getflags(root).doing(action)?.contains(IFlags::NOATIME) {
        return Ok(false);
    }
    let accessed = || root.metadata().map(|status| (status.atime(), status.atime_nsec())).doing(action);
    let before = accessed()?;
    let is_cleared = wait_briefly(|| {
        if is_plainly_thawed()? || Mark::Freezing.is_set_by_another(root)? {
            return Ok(true);
        }
        Dir::read_from(root).and_then(|mut entries| entries.next().transpose()).doing(action)?;
        Ok(accessed()? != before)
    })?;
    Ok(!is_cleared)
}

/// A shared lock on one byte of the root folder, far from any that a workload would lock.
#[derive(Clone, Copy)]
enum Mark {
    Freezing,
    Thawing,
}

impl Mark {
    fn offset(self) -> i64 {
        // The two are not adjacent, since the kernel would merge them.
        i64::from_be_bytes(*b"stowage\0") + 2 * self as i64
    }

    fn set(self, root: &File) -> Result<()> {
        self.control(root, libc::F_OFD_SETLK, libc::F_RDLCK).map(drop)
    }

    fn clear(self, root: &File) {
        // Closing the folder clears it too.
        let _ = self.control(root, libc::F_OFD_SETLK, libc::F_UNLCK);
    }

    fn is_set_by_another(self, root: &File) -> Result<bool> {
        let found = self.control(root, libc::F_OFD_GETLK, libc::F_WRLCK)?;
        Ok(i32::from(found.l_type) != libc::F_UNLCK && found.l_start == self.offset())
    }

    fn control(self, root: &File, command: i32, kind: i32) -> Result<libc::flock> {
        let mut range = libc::flock {
            l_type: kind as _,
            l_whence: libc::SEEK_SET as _,
            l_start: self.offset(),
            l_len: 1,
            l_pid: 0,
        };
        // SAFETY: both commands read one `flock`, and write no more than that.
        let result = checked(unsafe { libc::fcntl(root.as_raw_fd(), command, &raw mut range) });
        result.map(|_| range).doing(|| "lock the volume's root folder".into())
    }
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::host::filesystem::scratch::Scratch;
    use crate::host::mount::{self, Detached};

    #[test]
    fn a_freeze_for_a_copy_is_neither_reported_nor_ended_by_another() {
        let scratch = Scratch::mount("ext4", "16M");
        let point = scratch.point();
        let device = BlockDevice::open(mount::at(&point).unwrap().unwrap().device_name().unwrap()).unwrap();
        let probe = Detached::copy_of(&point).unwrap();
        probe.record_every_access().unwrap();
        let (copier, other) = (File::open(&point).unwrap(), probe.open_root().unwrap());
        scratch.detach();
        let report_and_thaw = || (is_left_frozen(FsType::Ext4, &device, &other).ok(), thaw_unless_copying(&other).ok());

        freeze(&copier).unwrap();
        let during_copy = report_and_thaw();
        drop(copier);
        // A child of another test may have inherited the descriptor.
        wait_briefly(|| Ok(!Mark::Freezing.is_set_by_another(&other)?)).unwrap();
        let after_its_death = report_and_thaw();
        thaw(&other).unwrap();

        assert_eq!([during_copy, after_its_death], [(Some(false), Some(false)), (Some(true), Some(true))]);
    }
}
