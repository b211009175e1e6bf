//! The mount table, as `/proc/<pid>/mountinfo` gives it.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::process::Pid;

use crate::host::{Context, Result, block_device, luks};

/// A place inside a filesystem. Unlike a path, it is the same in every mount namespace.
#[derive(Clone, Debug, PartialEq)]
pub struct Location {
    device: String,
    path: PathBuf,
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.device, self.path.components().collect::<PathBuf>().display())
    }
}

impl Location {
    pub fn of(folder: BorrowedFd<'_>) -> Result<Self> {
        let action = || "find where a folder lies".to_owned();
        let path = fs::read_link(format!("/proc/self/fd/{}", folder.as_raw_fd())).doing(action)?;
        Mount::holding(folder)?.locate(&path).ok_or(io::ErrorKind::NotFound).doing(action)
    }

    /// The path from the root of the filesystem.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn contains(&self, other: &Self) -> bool {
        self.device == other.device && other.path.starts_with(&self.path)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub id: u64,
    parent: u64,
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
        let found = MountTable::own()?.get(super::id_holding(file)?).cloned();
        found.ok_or(io::ErrorKind::NotFound).doing(|| "find the mount that holds a file".into())
    }

    pub fn has_any_option(&self, words: &[&str]) -> bool {
        self.filesystem_options.split(',').any(|option| words.contains(&option))
    }

    /// Whether a process answers for the filesystem, and not the kernel.
    pub fn is_fuse(&self) -> bool {
        matches!(self.filesystem.split('.').next(), Some("fuse" | "virtiofs"))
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
        let mapping = || luks::find(name).ok().flatten();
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

    /// Whether the mount is for writing and its filesystem is not, which is how the kernel reacts to disk errors.
    pub fn has_turned_read_only(&self) -> bool {
        self.has_any_option(&["ro", "emergency_ro", "shutdown"]) && self.options.starts_with("rw")
    }

    fn locate(&self, path: &Path) -> Option<Location> {
        let below = path.strip_prefix(&self.point).ok()?;
        Some(Location { device: self.root.device.clone(), path: self.root.path.join(below) })
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let text = |field: &[u8]| String::from_utf8_lossy(field).into_owned();
        let number = |field: &[u8]| str::from_utf8(field).ok()?.parse().ok();
        let mut fields = line.split(|&byte| byte == b' ');
        let (id, parent, device) = (number(fields.next()?)?, number(fields.next()?)?, text(fields.next()?));
        let root = fields.next()?;
        let root = Location { device, path: unescape(root.strip_suffix(b"//deleted").unwrap_or(root)) };
        let (point, options) = (unescape(fields.next()?), text(fields.next()?));
        let tags: Vec<_> = fields.by_ref().take_while(|field| *field != b"-").collect();
        let group = |prefix: &[u8]| tags.iter().find_map(|tag| number(tag.strip_prefix(prefix)?));
        let (peers, master) = (group(b"shared:"), group(b"master:"));
        let (filesystem, source) = (text(fields.next()?), unescape(fields.next()?));
        let filesystem_options = text(fields.next()?);
        Some(Self { id, parent, root, point, options, peers, master, filesystem, source, filesystem_options })
    }
}

/// The kernel writes a space, tab, newline or backslash as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    while let Some((&first, rest)) = field.split_first() {
        let digits = rest.get(..3).filter(|_| first == b'\\');
        let escaped = digits.and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        bytes.push(escaped.unwrap_or(first));
        field = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    OsString::from_vec(bytes).into()
}

#[derive(Debug)]
pub struct MountTable(Vec<Mount>);

impl MountTable {
    pub fn own() -> Result<Self> {
        Self::read("/proc/thread-self/mountinfo")
    }

    pub fn of(process: Pid) -> Result<Self> {
        Self::read(&format!("/proc/{}/mountinfo", process.as_raw_pid()))
    }

    fn read(path: &str) -> Result<Self> {
        fs::read(path).and_then(|text| Self::parse(&text)).doing(|| format!("read {path}"))
    }

    /// A line that cannot be read is an error: skipping it could make a mounted volume look unused.
    fn parse(text: &[u8]) -> io::Result<Self> {
        let lines = text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
        let malformed = |line| io::Error::other(format!("malformed line {:?}", OsStr::from_bytes(line)));
        lines.map(|line| Mount::parse(line).ok_or_else(|| malformed(line))).collect::<io::Result<_>>().map(Self)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mount> {
        self.0.iter()
    }

    pub fn get(&self, id: u64) -> Option<&Mount> {
        self.iter().find(|mount| mount.id == id)
    }

    /// The folder or file that a mount covers. The copies that propagation makes of one mount all cover the same one.
    pub fn covered_by(&self, mount: &Mount) -> Option<Location> {
        self.get(mount.parent)?.locate(&mount.point)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn escape(path: &[u8]) -> Vec<u8> {
        let one = |&byte: &u8| if b" \t\n\\".contains(&byte) { format!("\\{byte:03o}").into() } else { vec![byte] };
        path.iter().flat_map(one).collect()
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_path_and_any_tags_are_read_back(
            name in prop::collection::vec(prop_oneof![1u8..=255, Just(b'\\'), Just(b' '), b'0'..=b'7'], 1..24),
            peers in any::<Option<u64>>(),
            master in any::<Option<u64>>(),
        ) {
            let path = [b"/", &name[..]].concat();
            let tag = |label, group: Option<u64>| group.map_or(String::new(), |group| format!("{label}:{group} "));
            let tail = format!(" rw {}{}future:1 - ext4 /dev/loop3 rw\n", tag("shared", peers), tag("master", master));
            let line = [b"40 1 7:3 ", &escape(&path)[..], b" ", &escape(&path), tail.as_bytes()].concat();

            let table = MountTable::parse(&line).unwrap();
            let mount = table.get(40).unwrap();
            prop_assert_eq!(mount.point.as_os_str().as_bytes(), &path[..]);
            prop_assert_eq!(&mount.root.path, &mount.point);
            prop_assert_eq!((mount.peers, mount.master, mount.device_name()), (peers, master, Some("loop3")));
        }

        #[test]
        fn a_line_cut_short_is_an_error(length in 1usize..47) {
            let line = b"40 1 7:3 / /mnt/a rw shared:5 - ext4 /dev/loop3 rw";
            prop_assert!(MountTable::parse(&line[..length]).is_err());
        }
    }

    #[test]
    fn propagated_copies_cover_one_location() {
        let table = MountTable::parse(
            b"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n\
              2 1 8:1 /data/kubelet /var/lib/kubelet rw - ext4 /dev/sda1 rw\n\
              3 1 0:5 /loop2 /data/kubelet/a rw - devtmpfs udev rw\n\
              4 2 0:5 /loop2 /var/lib/kubelet/a rw - devtmpfs udev rw\n",
        )
        .unwrap();
        let covered = |id| table.covered_by(table.get(id).unwrap()).unwrap();
        assert_eq!(covered(3), covered(4));
        assert_eq!(table.get(3).unwrap().device_name(), Some("loop2"));
    }
}
