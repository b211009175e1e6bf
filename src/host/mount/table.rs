//! The mount table, as `/proc/<pid>/mountinfo` gives it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::{fs, io};

use rustix::process::Pid;

use super::{Location, Mount, index};
use crate::host::{Context, Result};

impl Mount {
    fn parse(line: &[u8]) -> Option<Self> {
        let text = |field: &[u8]| String::from_utf8_lossy(field).into_owned();
        let number = |field: &[u8]| str::from_utf8(field).ok()?.parse().ok();
        let mut fields = line.split(|&byte| byte == b' ');
        let (id, parent, device) = (number(fields.next()?)?, number(fields.next()?)?, text(fields.next()?));
        let (root, point, options) = (unescape(fields.next()?), unescape(fields.next()?), text(fields.next()?));
        let tags: Vec<_> = fields.by_ref().take_while(|field| *field != b"-").collect();
        let group = |prefix: &[u8]| tags.iter().find_map(|tag| number(tag.strip_prefix(prefix)?));
        let (peers, master) = (group(b"shared:"), group(b"master:"));
        let (filesystem, source) = (text(fields.next()?), unescape(fields.next()?));
        let root = Location::of_mount(device, &root, &filesystem, &source);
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

    /// A part of the table with every mount that `may_matter`, and the parent of each. It is cheap however many mounts
    /// there are. `may_matter` may see a stale copy of a mount, so it must test only what does not change.
    pub fn covering(may_matter: impl Fn(&Mount) -> bool) -> Result<Self> {
        index::select(may_matter).map_or_else(Self::own, |mounts| Ok(Self(mounts)))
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

    /// Whether the mount hides another at the same mount point.
    pub fn is_stacked(&self, mount: &Mount) -> bool {
        self.get(mount.parent).is_some_and(|below| below.point == mount.point && below.id != mount.id)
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

    #[test]
    fn an_nfs_mount_shows_the_folder_in_its_source() {
        for (source, folder) in [
            ("nas:/", "/"),
            ("nas:srv//pool/", "/srv/pool"),
            ("10.0.0.1:/srv/a:b/[c]:d\\040e", "/srv/a:b/[c]:d e"),
            ("[fd00::1]:/srv/pool", "/srv/pool"),
            ("[fe80::1%eth0]:/a]:b", "/a]:b"),
        ] {
            let mount = Mount::parse(format!("40 1 0:50 / /mnt rw - nfs4 {source} rw").as_bytes()).unwrap();
            assert_eq!(mount.root.path.to_str(), Some(folder));
        }
    }
}
