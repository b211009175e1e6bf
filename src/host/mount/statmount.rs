//! Asking the kernel about one mount, by an id that is never used twice.
//!
//! Every function gives `None` where it cannot answer, as before Linux 6.13. Callers then read the mount table.

use std::ffi::{CStr, OsStr};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use linux_raw_sys::general as linux;
use rustix::fs::{AtFlags, StatxFlags};
use rustix::io::{self, Errno};

use super::{CACHED_ONLY, Location, Mount};
use crate::host::checked;

/// Room for two paths of the greatest length, and the options.
const STRING_BYTES: usize = 12 << 10;
const IDS_AT_ONCE: usize = 2048;

/// `SB_SOURCE` is the newest of these fields, so a kernel that has it omits other strings only if they are empty.
const REQUIRED: u32 = linux::STATMOUNT_SB_BASIC
    | linux::STATMOUNT_MNT_BASIC
    | linux::STATMOUNT_MNT_ROOT
    | linux::STATMOUNT_MNT_POINT
    | linux::STATMOUNT_FS_TYPE
    | linux::STATMOUNT_SB_SOURCE;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Id(u64);

pub enum Found {
    Mount { mount: Box<Mount>, parent: Id },
    Unmounted,
}

#[repr(C)]
struct Reply {
    fields: linux::statmount,
    strings: [u8; STRING_BYTES],
}

/// The mount that holds `path`, or `folder` itself if the path is empty.
pub fn holding(folder: BorrowedFd<'_>, path: &Path) -> Option<Mount> {
    let unique = StatxFlags::from_bits_retain(linux::STATX_MNT_ID_UNIQUE);
    let status = rustix::fs::statx(folder, path, CACHED_ONLY | AtFlags::EMPTY_PATH, unique).ok()?;
    match describe(Id(status.stx_mnt_id)).filter(|_| status.stx_mask & unique.bits() != 0)? {
        Found::Mount { mount, .. } => Some(*mount),
        Found::Unmounted => None,
    }
}

/// The mounts that this thread can reach, in rising order.
pub fn list() -> Option<Vec<Id>> {
    let mut ids = Vec::<Id>::new();
    loop {
        let (known, last) = (ids.len(), ids.last().map_or(0, |id| id.0));
        ids.resize(known + IDS_AT_ONCE, Id(0));
        // SAFETY: listmount writes at most this many 64-bit ids.
        let count =
            unsafe { call(linux::__NR_listmount, u64::MAX, last, ids[known..].as_mut_ptr(), IDS_AT_ONCE) }.ok()?;
        ids.truncate(known + count);
        if count < IDS_AT_ONCE {
            return Some(ids);
        }
    }
}

pub fn describe(id: Id) -> Option<Found> {
    // SAFETY: a reply holds only integers, so all zeros is a value of it.
    let mut reply: Reply = unsafe { std::mem::zeroed() };
    let wanted = REQUIRED | linux::STATMOUNT_MNT_OPTS | linux::STATMOUNT_FS_SUBTYPE;
    // SAFETY: statmount writes at most this many bytes.
    match unsafe { call(linux::__NR_statmount, id.0, wanted.into(), &raw mut reply, size_of::<Reply>()) } {
        Ok(_) if reply.has(REQUIRED) => {
            Some(Found::Mount { mount: reply.mount().into(), parent: Id(reply.fields.mnt_parent_id) })
        }
        Err(Errno::NOENT) => Some(Found::Unmounted),
        _ => None,
    }
}

/// # Safety
/// `buffer` must have room for all that the syscall `number` writes when it is given `length`.
unsafe fn call<T>(number: u32, id: u64, param: u64, buffer: *mut T, length: usize) -> io::Result<usize> {
    // Every kernel that has these calls accepts the first version of the request.
    let request = linux::mnt_id_req { size: linux::MNT_ID_REQ_SIZE_VER0, spare: 0, mnt_id: id, param, mnt_ns_id: 0 };
    // SAFETY: the kernel reads `size` bytes of the request, and the caller vouches for the buffer.
    checked(unsafe { libc::syscall(number.into(), &raw const request, buffer, length, 0) })
}

impl Reply {
    fn has(&self, fields: u32) -> bool {
        self.fields.mask & u64::from(fields) == u64::from(fields)
    }

    fn string(&self, offset: u32) -> &OsStr {
        let text = self.strings.get(offset as usize..).and_then(|rest| CStr::from_bytes_until_nul(rest).ok());
        OsStr::from_bytes(text.unwrap_or_default().to_bytes())
    }

    fn text(&self, field: u32, offset: u32) -> Option<String> {
        self.has(field).then(|| self.string(offset).to_string_lossy().into_owned()).filter(|text| !text.is_empty())
    }

    /// Spells the fields as the mount table does.
    fn mount(&self) -> Mount {
        let fields = &self.fields;
        let [root, source] = [fields.mnt_root, fields.sb_source].map(|offset| Path::new(self.string(offset)));
        let device = format!("{}:{}", fields.sb_dev_major, fields.sb_dev_minor);
        let kind = [(linux::STATMOUNT_FS_TYPE, fields.fs_type), (linux::STATMOUNT_FS_SUBTYPE, fields.fs_subtype)];
        let kind: Vec<_> = kind.into_iter().filter_map(|(field, offset)| self.text(field, offset)).collect();
        let filesystem = kind.join(".");
        let general =
            [(linux::MS_SYNCHRONOUS, "sync"), (linux::MS_DIRSYNC, "dirsync"), (linux::MS_LAZYTIME, "lazytime")];
        let general = words(fields.sb_flags.into(), linux::MS_RDONLY, &general);
        let own = self.text(linux::STATMOUNT_MNT_OPTS, fields.mnt_opts);
        Mount {
            id: fields.mnt_id_old.into(),
            parent: fields.mnt_parent_id_old.into(),
            root: Location::of_mount(device, root, &filesystem, source),
            point: self.string(fields.mnt_point).into(),
            options: options(fields.mnt_attr),
            peers: Some(fields.mnt_peer_group).filter(|&group| group != 0),
            master: Some(fields.mnt_master).filter(|&group| group != 0),
            filesystem,
            source: source.into(),
            filesystem_options: own.map_or(general.clone(), |own| format!("{general},{own}")),
        }
    }
}

fn options(attributes: u64) -> String {
    // The access time mode is a number, and zero means relatime. This bit stands in for that value.
    const RELATIME: u32 = 1 << 31;
    let is_relative = attributes & u64::from(linux::MOUNT_ATTR__ATIME) == 0;
    let names = [
        (linux::MOUNT_ATTR_NOSUID, "nosuid"),
        (linux::MOUNT_ATTR_NODEV, "nodev"),
        (linux::MOUNT_ATTR_NOEXEC, "noexec"),
        (linux::MOUNT_ATTR_NOATIME, "noatime"),
        (linux::MOUNT_ATTR_NODIRATIME, "nodiratime"),
        (RELATIME, "relatime"),
        (linux::MOUNT_ATTR_NOSYMFOLLOW, "nosymfollow"),
        (linux::MOUNT_ATTR_IDMAP, "idmapped"),
    ];
    words(attributes | if is_relative { RELATIME.into() } else { 0 }, linux::MOUNT_ATTR_RDONLY, &names)
}

fn words(flags: u64, read_only: u32, names: &[(u32, &str)]) -> String {
    let has = |flag: u32| flags & u64::from(flag) != 0;
    let rest = names.iter().filter(|(flag, _)| has(*flag)).map(|(_, name)| *name);
    std::iter::once(if has(read_only) { "ro" } else { "rw" }).chain(rest).collect::<Vec<_>>().join(",")
}
