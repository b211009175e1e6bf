//! Owner, mode, times and extended attributes: read from one inode and given to another.

use std::ffi::{CStr, CString};
use std::os::fd::BorrowedFd;

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, Statx, StatxTimestamp, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::{Errno, Result};

use crate::host::path_through;

/// The kernel's limit on one value, and on the list of names.
const XATTR_MAX: usize = 64 << 10;

/// Attributes that only their own kind of filesystem takes. NFSv4 shows one on every file.
const OF_ONE_FILESYSTEM: [&[u8]; 2] = [b"system.nfs4_", b"btrfs."];

/// Stowage's own notes about a volume, which are no part of its content.
const OWN_PREFIX: &[u8] = b"trusted.stowage.";

/// A descriptor, and which calls it takes.
#[derive(Clone, Copy)]
pub enum Inode<'fd> {
    Open(BorrowedFd<'fd>),
    /// Opened with `O_PATH`.
    Pinned(BorrowedFd<'fd>),
}

#[derive(Debug, PartialEq)]
pub struct Attributes {
    pub kind: FileType,
    pub mode: Mode,
    pub owner: u32,
    pub group: u32,
    pub accessed: Timespec,
    pub modified: Timespec,
    pub extended: Vec<(CString, Vec<u8>)>,
}

impl Attributes {
    pub fn basic(stat: Statx) -> Self {
        Self {
            kind: FileType::from_raw_mode(stat.stx_mode.into()),
            mode: Mode::from_raw_mode(stat.stx_mode.into()),
            owner: stat.stx_uid,
            group: stat.stx_gid,
            accessed: time(stat.stx_atime),
            modified: time(stat.stx_mtime),
            extended: Vec::new(),
        }
    }

    pub fn read(inode: Inode, stat: Statx) -> Result<Self> {
        let mut attributes = Self::basic(stat);
        let names = inode.xattr_names()?;
        let names = names.split_inclusive(|byte| *byte == 0).filter(|name| !name.starts_with(OWN_PREFIX));
        for name in names.flat_map(CStr::from_bytes_with_nul) {
            match inode.xattr(name) {
                Err(Errno::NODATA) => {}
                value => attributes.extended.push((name.to_owned(), value?)),
            }
        }
        Ok(attributes)
    }

    /// Roughly how many bytes these attributes and a file name take, in memory or on disk.
    pub fn weight(&self) -> usize {
        512 + self.extended.iter().map(|(name, value)| 64 + name.count_bytes() + value.len()).sum::<usize>()
    }

    /// Removes the extended attributes that are not among these, except a label that the node gives to every file.
    pub fn remove_other_extended(&self, file: BorrowedFd) -> Result<()> {
        let is_other =
            |name: &&CStr| *name != c"security.selinux" && self.extended.iter().all(|(own, _)| **own != **name);
        let names = Inode::Open(file).xattr_names()?;
        let names = names.split_inclusive(|byte| *byte == 0).flat_map(CStr::from_bytes_with_nul);
        names.filter(is_other).try_for_each(|name| fs::fremovexattr(file, name))
    }

    /// Call this once the contents are written. The order matters: a write or a change of owner clears the setuid bit
    /// and `security.capability`.
    pub fn apply(&self, inode: Inode) -> Result<()> {
        let is_symlink = self.kind == FileType::Symlink;
        let (Inode::Open(fd) | Inode::Pinned(fd)) = inode;
        let (owner, group) = (Uid::from_raw(self.owner), Gid::from_raw(self.group));
        fs::chownat(fd, "", Some(owner), Some(group), AtFlags::EMPTY_PATH)?;
        for (name, value) in &self.extended {
            match inode.set_xattr(name, value) {
                // Symlinks take few attributes, and a mount can dictate the SELinux label.
                Err(Errno::NOTSUP | Errno::PERM) if is_symlink || **name == *c"security.selinux" => {}
                Err(Errno::NOTSUP) if OF_ONE_FILESYSTEM.iter().any(|start| name.to_bytes().starts_with(start)) => {}
                result => result?,
            }
        }
        if !is_symlink {
            inode.set_mode(self.mode)?;
        }
        inode.set_times(&Timestamps { last_access: self.accessed, last_modification: self.modified })
    }
}

/// Drops the ACLs that a new directory inherited, so that new entries do not inherit them too.
pub fn drop_acls(directory: BorrowedFd) -> Result<()> {
    for name in [c"system.posix_acl_default", c"system.posix_acl_access"] {
        match fs::fremovexattr(directory, name) {
            Err(Errno::NODATA | Errno::NOTSUP) => {}
            result => result?,
        }
    }
    Ok(())
}

fn time(stamp: StatxTimestamp) -> Timespec {
    Timespec { tv_sec: stamp.tv_sec, tv_nsec: stamp.tv_nsec.into() }
}

/// Tries a small buffer first, because the kernel allocates as much as it is offered.
fn fetch(fill: impl Fn(&mut [u8]) -> Result<usize>) -> Result<Vec<u8>> {
    let attempt = |size| {
        let mut buffer = vec![0; size];
        let length = fill(&mut buffer)?;
        buffer.truncate(length);
        buffer.shrink_to_fit();
        Ok(buffer)
    };
    attempt(256).or_else(|errno| if errno == Errno::RANGE { attempt(XATTR_MAX) } else { Err(errno) })
}

impl Inode<'_> {
    fn xattr_names(self) -> Result<Vec<u8>> {
        let names = fetch(|buffer| match self {
            Self::Open(fd) => fs::flistxattr(fd, buffer),
            Self::Pinned(fd) => fs::listxattr(path_through(fd), buffer),
        });
        if names == Err(Errno::NOTSUP) { Ok(Vec::new()) } else { names }
    }

    fn xattr(self, name: &CStr) -> Result<Vec<u8>> {
        fetch(|buffer| match self {
            Self::Open(fd) => fs::fgetxattr(fd, name, buffer),
            Self::Pinned(fd) => fs::getxattr(path_through(fd), name, buffer),
        })
    }

    fn set_xattr(self, name: &CStr, value: &[u8]) -> Result<()> {
        match self {
            Self::Open(fd) => fs::fsetxattr(fd, name, value, XattrFlags::empty()),
            Self::Pinned(fd) => fs::setxattr(path_through(fd), name, value, XattrFlags::empty()),
        }
    }

    fn set_mode(self, mode: Mode) -> Result<()> {
        match self {
            Self::Open(fd) => fs::fchmod(fd, mode),
            Self::Pinned(fd) => fs::chmod(path_through(fd), mode),
        }
    }

    fn set_times(self, times: &Timestamps) -> Result<()> {
        match self {
            Self::Open(fd) => fs::futimens(fd, times),
            Self::Pinned(fd) => fs::utimensat(fs::CWD, path_through(fd), times, AtFlags::empty()),
        }
    }
}
