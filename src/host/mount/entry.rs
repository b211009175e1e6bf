//! One mount, and a place within a filesystem.

use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use super::{MountTable, statmount};
use crate::host::{Context, Result, block_device, device_mapper, files, loop_device, luks};

/// A place inside a filesystem. Unlike a path, it is the same in every mount namespace.
#[derive(Clone, Debug, PartialEq)]
pub struct Location {
    pub(super) device: String,
    pub(super) path: PathBuf,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.device, self.path.components().collect::<PathBuf>().display())
    }
}

impl Location {
    /// What a mount shows, from the fields that the kernel gives for it.
    pub(super) fn of_mount(device: String, root: &Path, filesystem: &str, source: &Path) -> Self {
        let root = root.as_os_str().as_bytes();
        let path = match filesystem {
            // NFS gives every mount the root `/`, and puts the folder in the source.
            "nfs" | "nfs4" => Path::new("/").join(path_on_server(source)).components().collect(),
            _ => OsStr::from_bytes(root.strip_suffix(b"//deleted").unwrap_or(root)).into(),
        };
        Self { device, path }
    }

    pub fn of(folder: BorrowedFd<'_>) -> Result<Self> {
        let action = || "find where a folder lies".to_owned();
        let path = fs::read_link(files::path_through(folder)).doing(action)?;
        Mount::holding(folder)?.locate(&path).ok_or(io::ErrorKind::NotFound).doing(action)
    }

    /// The path from the root of the filesystem.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn join(&self, relative: impl AsRef<Path>) -> Self {
        Self { device: self.device.clone(), path: self.path.join(relative) }
    }

    /// The path from here to a place inside.
    pub fn path_to<'a>(&self, other: &'a Self) -> Option<&'a Path> {
        other.path.strip_prefix(&self.path).ok().filter(|_| self.device == other.device)
    }

    pub fn contains(&self, other: &Self) -> bool {
        self.path_to(other).is_some()
    }

    /// A looser [`Self::contains`] for [`MountTable::covering`]. It compares only the last two path components, so it
    /// still matches a mount that was cached before a folder above them was renamed.
    pub fn may_contain(&self) -> impl Fn(&Mount) -> bool + Sync {
        let names: Vec<_> = self.path.iter().skip(1).map(|name| name.to_string_lossy()).collect();
        let tail = names[names.len().saturating_sub(2)..].join("/");
        move |mount| mount.root.device == self.device && mount.root.path.to_string_lossy().contains(&tail)
    }
}

/// The path in `server:/path` or `[address]:/path`.
fn path_on_server(source: &Path) -> &OsStr {
    let source = source.as_os_str().as_bytes();
    let bracket = source.iter().position(|&byte| byte == b']').filter(|_| source.starts_with(b"["));
    let rest = &source[bracket.unwrap_or(0)..];
    OsStr::from_bytes(rest.splitn(2, |&byte| byte == b':').nth(1).unwrap_or_default())
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub id: u64,
    pub(super) parent: u64,
    /// What is mounted.
    pub root: Location,
    pub point: PathBuf,
    /// The flags of this mount alone, such as `ro,noexec`.
    pub options: String,
    /// The peer group that this mount exchanges mount events with.
    pub peers: Option<u64>,
    /// The peer group that it only receives them from.
    pub master: Option<u64>,
    pub filesystem: String,
    pub source: PathBuf,
    pub(super) filesystem_options: String,
}

impl Mount {
    pub fn holding(file: BorrowedFd<'_>) -> Result<Self> {
        if let Some(mount) = statmount::holding(file, Path::new("")) {
            return Ok(mount);
        }
        let found = MountTable::own()?.get(super::id_holding(file)?).cloned();
        found.ok_or(io::ErrorKind::NotFound).doing(|| "find the mount that holds a file".into())
    }

    pub fn has_any_option(&self, words: &[&str]) -> bool {
        self.filesystem_options.split(',').any(|option| words.contains(&option))
    }

    pub fn is_in_memory(&self) -> bool {
        matches!(self.filesystem.as_str(), "tmpfs" | "ramfs" | "devtmpfs")
    }

    /// Whether a process answers for the filesystem, and not the kernel.
    pub fn is_fuse(&self) -> bool {
        matches!(self.filesystem.split('.').next(), Some("fuse" | "virtiofs"))
    }

    pub fn is_smb(&self) -> bool {
        matches!(self.filesystem.as_str(), "cifs" | "smb3")
    }

    /// Whether this is a kind of filesystem that several machines can mount.
    pub fn is_networked(&self) -> bool {
        const KINDS: [&str; 12] =
            ["nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "beegfs", "gpfs", "gfs2", "ocfs2", "afs", "9p"];
        KINDS.contains(&self.filesystem.as_str()) || self.is_fuse() && !self.filesystem.ends_with("overlayfs")
    }

    /// Whether this may be a device file bound over another file, as a raw block volume is.
    pub fn is_device_file(&self) -> bool {
        let folder = self.root.path.parent().and_then(Path::to_str);
        matches!(self.filesystem.as_str(), "devtmpfs" | "tmpfs") && matches!(folder, Some("/" | "/mapper"))
    }

    /// The kernel's name for the block device that this mount exposes, as a filesystem or as a device file.
    pub fn device_name(&self) -> Option<&str> {
        let path = if self.is_device_file() { &self.root.path } else { self.source.strip_prefix("/dev").ok()? };
        path.file_name()?.to_str()
    }

    /// Like [`Self::device_name`], also for a mount that was made through another name such as `/dev/mapper/x`.
    pub fn kernel_device_name(&self) -> Option<String> {
        let name = self.device_name()?;
        let mapping = || device_mapper::find(name).ok().flatten();
        let resolved = if self.is_device_file() {
            self.root.path.starts_with("/mapper").then(mapping).flatten()
        } else if self.source.parent() == Some(Path::new("/dev")) {
            None
        } else {
            // Btrfs has a device number of its own.
            block_device::name_of_number(&self.root.device).or_else(mapping)
        };
        Some(resolved.unwrap_or_else(|| name.to_owned()))
    }

    /// The device that this mount exposes, seen through any read-only view and any mapping of stowage's own.
    pub fn base_device(&self) -> Option<String> {
        self.devices().pop()
    }

    pub fn shows_device(&self, device: &str) -> bool {
        self.devices().iter().any(|name| name == device)
    }

    /// From the top down.
    fn devices(&self) -> Vec<String> {
        let Some(top) = self.kernel_device_name() else { return Vec::new() };
        let viewed = if self.is_device_file() { loop_device::base_of(&top) } else { top.clone() };
        let stored = luks::under(&viewed);
        let mapped = device_mapper::under(stored.as_ref().unwrap_or(&viewed));
        [top, viewed].into_iter().chain(stored).chain(mapped).collect()
    }

    /// Whether the mount is for writing and its filesystem is not, which is how the kernel reacts to disk errors.
    pub fn has_turned_read_only(&self) -> bool {
        self.has_any_option(&["ro", "emergency_ro", "shutdown"]) && self.options.starts_with("rw")
    }

    pub(super) fn locate(&self, path: &Path) -> Option<Location> {
        Some(self.root.join(path.strip_prefix(&self.point).ok()?))
    }
}
