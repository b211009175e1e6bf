//! Mounts that exist only as a descriptor.
//!
//! A mount gets its flags before it is attached. Propagation copies a new mount but not a later remount, so flags set
//! afterwards would hold in stowage's namespace and not in the caller's. A mount that is never attached ends with its
//! descriptor, so a kill leaves none behind.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, fsconfig_create,
    fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, mount_change, move_mount, open_tree,
};
use rustix::thread::UnshareFlags;

use super::{FsOption, MountFlags, MountTable};
use crate::host::filesystem::FsType;
use crate::host::{BlockDevice, Context, Error, Owner, Result, checked, on_new_thread, path_through};

pub struct Detached(OwnedFd);

impl Detached {
    /// A bind mount of an open folder or file.
    pub fn bind(source: BorrowedFd<'_>) -> Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
        open_tree(source, "", flags).map(Self).doing(|| "make a bind mount".into())
    }

    /// Another mount of what is at `path`, without the mounts inside it. Using it does not keep that path busy.
    pub fn copy_of(path: &Path) -> Result<Self> {
        let flags =
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
        open_tree(CWD, path, flags).map(Self).doing(|| format!("make a bind mount of {path:?}"))
    }

    /// A bind mount of a new device file, so that the one in `/dev`, which outlives the volume, keeps its owner. The
    /// file lies at the top of a tmpfs of its own under the kernel's name for the device, which is how
    /// [`super::Mount`] knows it.
    pub fn device_file(device: &BlockDevice, owner: Owner) -> Result<Self> {
        let action = || format!("make a device file for {device}");
        let context = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC).doing(action)?;
        fsconfig_set_string(&context, "size", "4k").and_then(|()| fsconfig_create(&context)).doing(action)?;
        let folder = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty()).doing(action)?;
        let number = device.file().metadata().doing(action)?.rdev();
        rustix::fs::mknodat(&folder, device.name(), FileType::BlockDevice, Mode::empty(), number).doing(action)?;
        owner.apply_to_device_file(&path_through(&folder).join(device.name()))?;

        // Before Linux 6.15 only an attached mount can be bound. So the tmpfs is attached in a namespace that ends with
        // its thread, and from which nothing propagates. Any folder would do, and `/proc` is sure to be there.
        let bind = || {
            // SAFETY: this unshares the mounts, the root and the working directory, and no descriptors.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.doing(action)?;
            mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC).doing(action)?;
            move_mount(&folder, "", CWD, "/proc", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH).doing(action)?;
            Self::copy_of(&Path::new("/proc").join(device.name()))
        };
        on_new_thread(bind)
    }

    /// A mount of the filesystem on a device. Where that is mounted already, both mounts share one superblock, which
    /// keeps the options of the first.
    pub fn filesystem(device: &BlockDevice, kind: FsType, options: &[FsOption]) -> Result<Self> {
        // A restored volume has its source's UUID, and XFS would mount only one of the two.
        let own = (kind == FsType::Xfs).then(|| FsOption::flag("nouuid"));
        Self::create(kind.name(), &device.path(), &[own.as_slice(), options].concat())
    }

    pub(in crate::host) fn create(filesystem: &'static str, source: &Path, options: &[FsOption]) -> Result<Self> {
        let action = || format!("mount {} as {filesystem}", source.display());
        let context = fsopen(filesystem, FsOpenFlags::FSOPEN_CLOEXEC).doing(action)?;
        fsconfig_set_string(&context, "source", source).doing(action)?;
        for FsOption { name, value } in options {
            let accepted = match value {
                Some(value) => fsconfig_set_string(&context, name.as_str(), value.as_str()),
                None => fsconfig_set_flag(&context, name.as_str()),
            };
            match accepted {
                Err(Errno::INVAL) => return Err(Error::RefusedFlag { filesystem, name: name.clone() }),
                other => other.doing(action)?,
            }
        }
        fsconfig_create(&context).doing(|| format!("{} (the kernel log has the reason)", action()))?;
        fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty()).map(Self).doing(action)
    }

    /// Another mount of a filesystem that is mounted already. SELinux insists on the first mount's contexts.
    pub fn once_more(device: &BlockDevice, kind: FsType, table: &MountTable) -> Result<Self> {
        let first = table.iter().find(|mount| mount.kernel_device_name().as_deref() == Some(device.name()));
        let flags = first.and_then(|mount| MountFlags::parse(&[&mount.filesystem_options]).ok()).unwrap_or_default();
        let contexts: Vec<_> =
            flags.options().iter().filter(|option| option.name.ends_with("context")).cloned().collect();
        Self::filesystem(device, kind, &contexts)
    }

    pub fn open_root(&self) -> Result<File> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        rustix::fs::openat(&self.0, ".", flags, Mode::empty()).map(File::from).doing(|| "open a new mount".into())
    }

    /// Makes every read through this mount update the access time, whatever flags it has inherited.
    pub fn record_every_access(&self) -> Result<()> {
        let clear = MountAttrFlags::MOUNT_ATTR_RDONLY
            | MountAttrFlags::MOUNT_ATTR_NODIRATIME
            | MountAttrFlags::MOUNT_ATTR__ATIME;
        self.change(MountAttrFlags::MOUNT_ATTR_STRICTATIME, clear).doing(|| "set the flags of a new mount".into())
    }

    /// Sets the flags and puts the mount at `target`, which must not be a symlink.
    pub fn attach(self, target: &Path, flags: &MountFlags) -> Result<()> {
        let (set, clear) = flags.attributes();
        self.change(set, clear).doing(|| format!("set the mount flags of {target:?}"))?;
        move_mount(&self.0, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
            .doing(|| format!("mount at {target:?}"))
    }

    fn change(&self, set: MountAttrFlags, clear: MountAttrFlags) -> rustix::io::Result<()> {
        let attributes = libc::mount_attr {
            attr_set: set.bits().into(),
            attr_clr: clear.bits().into(),
            // A bind mount would otherwise be a peer of the pool, and mounts made inside it would appear there.
            propagation: MountPropagationFlags::PRIVATE.bits().into(),
            userns_fd: 0,
        };
        mount_setattr(self.0.as_raw_fd(), &attributes)
    }
}

/// Whether the kernel has `mount_setattr`, the newest call that stowage needs (Linux 5.12).
pub fn kernel_is_supported() -> bool {
    let nothing = libc::mount_attr { attr_set: 0, attr_clr: 0, propagation: 0, userns_fd: 0 };
    mount_setattr(-1, &nothing) != Err(Errno::NOSYS)
}

fn mount_setattr(mount: i32, attributes: &libc::mount_attr) -> rustix::io::Result<()> {
    let (path, size) = (c"".as_ptr(), size_of::<libc::mount_attr>());
    let attributes = std::ptr::from_ref(attributes);
    // SAFETY: the kernel only reads the path, which ends in NUL, and `size` bytes of `attributes`.
    let result = unsafe { libc::syscall(libc::SYS_mount_setattr, mount, path, libc::AT_EMPTY_PATH, attributes, size) };
    checked(result).map(drop)
}
