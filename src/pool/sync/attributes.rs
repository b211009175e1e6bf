//! A file's attributes and name, on the wire.

use std::ffi::{CString, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{FileType, Mode, Timespec};

use super::proto;
use crate::host::tree::Attributes;

impl From<Attributes> for proto::Attributes {
    fn from(Attributes { kind, mode, owner, group, accessed, modified, extended }: Attributes) -> Self {
        Self {
            mode: kind.as_raw_mode() | mode.bits(),
            owner,
            group,
            accessed_seconds: accessed.tv_sec,
            accessed_nanoseconds: accessed.tv_nsec,
            modified_seconds: modified.tv_sec,
            modified_nanoseconds: modified.tv_nsec,
            extended: extended.into_iter().map(|(name, value)| proto::Extended { name: name.into(), value }).collect(),
        }
    }
}

impl TryFrom<proto::Attributes> for Attributes {
    type Error = io::Error;

    fn try_from(sent: proto::Attributes) -> io::Result<Self> {
        let extended = sent.extended.into_iter().map(|one| Ok((CString::new(one.name)?, one.value)));
        Ok(Self {
            kind: FileType::from_raw_mode(sent.mode),
            mode: Mode::from_raw_mode(sent.mode),
            owner: sent.owner,
            group: sent.group,
            accessed: Timespec { tv_sec: sent.accessed_seconds, tv_nsec: sent.accessed_nanoseconds },
            modified: Timespec { tv_sec: sent.modified_seconds, tv_nsec: sent.modified_nanoseconds },
            extended: extended.collect::<io::Result<_>>()?,
        })
    }
}

/// Refuses a name that could lead out of its directory.
pub fn plain_name(name: &[u8]) -> io::Result<&OsStr> {
    if matches!(name, b"" | b"." | b"..") || name.contains(&b'/') {
        return Err(io::Error::other("the other node sent a name that is no plain name"));
    }
    Ok(OsStr::from_bytes(name))
}
