//! Project quotas of ext4 and xfs, which limit the space of one folder and all that is made in it.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;

use linux_raw_sys::general::{__NR_quotactl_fd, FS_XFLAG_PROJINHERIT, fsxattr};
use linux_raw_sys::ioctl::{FS_IOC_FSGETXATTR, FS_IOC_FSSETXATTR};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::{Context, Result, files, ioctl, space};

/// Far above the numbers that people, the kubelet and container runtimes count up from.
const OWN_IDS: Range<u32> = 0x5000_0000..0x6000_0000;
const PROJECT_QUOTA: u32 = 2;
/// The unit of a limit.
const BLOCK_BYTES: u64 = 1024;
const TRIAL_BYTES: u64 = 256 << 10;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Quota {
    /// Zero for none.
    pub limit: u64,
    pub used: u64,
}

/// One of stowage's own.
#[derive(Clone, Copy)]
pub struct Project(u32);

impl Project {
    pub fn of(folder: &File) -> Option<Self> {
        attributes(folder).ok().map(|found| found.fsx_projid).filter(|id| OWN_IDS.contains(id)).map(Self)
    }

    /// One that nothing uses. `None` unless a limit is seen to hold on the folder's filesystem: ext4 also takes limits
    /// that it does not enforce. A folder in someone else's project gets none, since its files would escape that limit.
    pub fn new_in(folder: &File) -> Result<Option<Self>> {
        if !attributes(folder).is_ok_and(|found| found.fsx_projid == 0) {
            return Ok(None);
        }
        loop {
            let project = Self(fastrand::u32(OWN_IDS));
            match project.quota(folder) {
                Some(quota) if quota != Quota::default() => {}
                Some(_) => return Ok(project.holds_its_limit(folder)?.then_some(project)),
                None => return Ok(None),
            }
        }
    }

    fn holds_its_limit(self, folder: &File) -> Result<bool> {
        let file = files::nameless_file(folder)?;
        self.tag(&file, 0)?;
        self.set_limit(folder, TRIAL_BYTES)?;
        let exceed = || space::allocate(&file, 0..2 * TRIAL_BYTES);
        let as_workload = || {
            // Ext4 lets this capability pass a limit. It is given up for one thread only.
            let mut sets = capabilities(None)?;
            sets.effective -= CapabilitySet::SYS_RESOURCE;
            set_capabilities(None, sets).and_then(|()| exceed())
        };
        let outcome = std::thread::scope(|scope| scope.spawn(as_workload).join().unwrap_or(Err(Errno::CANCELED)));
        self.set_limit(folder, 0)?;
        // Xfs answers as it does when it is full, so the same request must now succeed.
        let was_refused = matches!(outcome, Err(Errno::DQUOT | Errno::NOSPC));
        Ok(was_refused && exceed().doing(|| "try a project quota".into())?)
    }

    /// The folder must be empty.
    pub fn assign(self, folder: &File) -> Result<()> {
        self.tag(folder, FS_XFLAG_PROJINHERIT)
    }

    fn tag(self, file: &File, flags: u32) -> Result<()> {
        let tag = |found: fsxattr| {
            let mut wanted = fsxattr { fsx_projid: self.0, fsx_xflags: found.fsx_xflags | flags, ..found };
            // SAFETY: the request reads one `fsxattr`.
            unsafe { ioctl::with(file, FS_IOC_FSSETXATTR, &mut wanted) }
        };
        attributes(file).and_then(tag).doing(|| "put a folder under a project quota".into())
    }

    /// `None` if the filesystem keeps no project quotas, or the kernel is older than 5.14.
    pub fn quota(self, on: &File) -> Option<Quota> {
        match self.request(on, libc::Q_GETQUOTA, 0) {
            Ok(found) => Some(Quota { limit: found.dqb_bhardlimit * BLOCK_BYTES, used: found.dqb_curspace }),
            // Xfs has no record of a project that was never used.
            Err(Errno::NOENT) => Some(Quota::default()),
            Err(_) => None,
        }
    }

    /// Zero lifts the limit.
    pub fn set_limit(self, on: &File, bytes: u64) -> Result<()> {
        self.request(on, libc::Q_SETQUOTA, bytes.div_ceil(BLOCK_BYTES)).map(drop).doing(|| "set a project quota".into())
    }

    fn request(self, on: &File, command: i32, blocks: u64) -> rustix::io::Result<libc::dqblk> {
        // SAFETY: the struct holds only integers, so all zeros is a value of it.
        let mut quota: libc::dqblk = unsafe { std::mem::zeroed() };
        (quota.dqb_bhardlimit, quota.dqb_valid) = (blocks, libc::QIF_BLIMITS);
        let command = command.cast_unsigned() << 8 | PROJECT_QUOTA;
        // SAFETY: both commands read or write one `dqblk`.
        let outcome =
            unsafe { libc::syscall(__NR_quotactl_fd.into(), on.as_raw_fd(), command, self.0, &raw mut quota) };
        super::checked(outcome).map(|_| quota)
    }
}

fn attributes(file: &File) -> rustix::io::Result<fsxattr> {
    // SAFETY: the struct holds only integers, so all zeros is a value of it.
    let mut found: fsxattr = unsafe { std::mem::zeroed() };
    // SAFETY: the request writes one `fsxattr`.
    unsafe { ioctl::with(file, FS_IOC_FSGETXATTR, &mut found) }.map(|()| found)
}
