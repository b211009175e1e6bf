//! One member, from its header and the extensions before it.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::{self, FileType, Mode, Timespec};
use tar::{EntryType, Header};

use super::pax::Records;
use super::{Attributes, Block, Content, Fault, Layout, Member, sparse};

pub const BAD_NUMBER: Fault = Fault::Corrupt("a header has a bad number");

#[derive(Default)]
pub struct Extensions {
    pub records: Records,
    pub long_name: Option<Vec<u8>>,
    pub long_link: Option<Vec<u8>>,
}

/// `next` gives the blocks after the header, where a sparse file has its map.
pub fn member(
    header: &Header,
    Extensions { records, long_name, long_link }: &Extensions,
    next: impl FnMut() -> io::Result<Block>,
) -> io::Result<Member> {
    let size = number(records, "size", header.entry_size())?;
    let target = || path(records.get("linkpath"), long_link, &header.link_name_bytes().unwrap_or_default());
    let device = || {
        let numbers = header.device_major().ok().flatten().zip(header.device_minor().ok().flatten());
        numbers.map(|(major, minor)| Content::Special(fs::makedev(major, minor))).ok_or(BAD_NUMBER)
    };
    let (kind, content) = match header.entry_type() {
        EntryType::Regular | EntryType::Continuous => (FileType::RegularFile, file(records, size, next)?),
        EntryType::GNUSparse => {
            let header = header.as_gnu().ok_or(Fault::Unsupported("an unknown kind of sparse file"))?;
            (FileType::RegularFile, Content::File(sparse::read_old(header, size, next)?))
        }
        EntryType::Directory => (FileType::Directory, Content::Directory),
        EntryType::Link if size == 0 => (FileType::RegularFile, Content::HardLink(target())),
        EntryType::Symlink if size == 0 => (FileType::Symlink, Content::Symlink(target())),
        EntryType::Char if size == 0 => (FileType::CharacterDevice, device()?),
        EntryType::Block if size == 0 => (FileType::BlockDevice, device()?),
        EntryType::Fifo if size == 0 => (FileType::Fifo, Content::Special(0)),
        _ => return Err(Fault::Unsupported("a member of an unknown kind, as an incremental one has").into()),
    };
    let path = path(records.get("GNU.sparse.name").or(records.get("path")), long_name, &header.path_bytes());
    Ok(Member { path, content, attributes: attributes(kind, header, records)? })
}

fn file(records: &Records, size: u64, next: impl FnMut() -> io::Result<Block>) -> io::Result<Content> {
    Ok(Content::File(match (records.number("GNU.sparse.major")?, records.number("GNU.sparse.realsize")?) {
        (Some(1), Some(length)) => sparse::read(length, size, next)?,
        _ if records.keys().any(|key| key.starts_with(b"GNU.sparse.")) => {
            return Err(Fault::Unsupported("a sparse file of a version other than 1.0").into());
        }
        _ => Layout::dense(size),
    }))
}

fn attributes(kind: FileType, header: &Header, records: &Records) -> Result<Attributes, Fault> {
    // chown reads the largest number as "leave unchanged".
    let id =
        |key, field| u32::try_from(number(records, key, field)?).ok().filter(|id| *id != u32::MAX).ok_or(BAD_NUMBER);
    let modified = match records.time("mtime")? {
        Some(time) => time,
        None => Timespec { tv_sec: header.mtime().map_err(|_| BAD_NUMBER)?.cast_signed(), tv_nsec: 0 },
    };
    check_acls(records)?;
    Ok(Attributes {
        kind,
        mode: Mode::from_raw_mode(header.mode().map_err(|_| BAD_NUMBER)? & 0o7777),
        owner: id("uid", header.uid())?,
        group: id("gid", header.gid())?,
        accessed: modified,
        modified,
        extended: records.xattrs()?,
    })
}

/// `tar --acls` writes user names, whose ids only that machine knows. Dropping the ACL instead would give the file's
/// group the rights of the mask.
fn check_acls(records: &Records) -> Result<(), Fault> {
    let is_lost = |which: &str, says_more_than_the_mode: fn(&[u8]) -> bool| {
        records.get(&format!("SCHILY.acl.{which}")).is_some_and(says_more_than_the_mode)
            && records.get(&format!("SCHILY.xattr.system.posix_acl_{which}")).is_none()
    };
    let has_mask = |text: &[u8]| String::from_utf8_lossy(text).contains("mask:");
    if is_lost("access", has_mask) || is_lost("default", |text| !text.is_empty()) {
        return Err(Fault::Unsupported("ACLs as text, from --acls"));
    }
    Ok(())
}

fn number(records: &Records, key: &str, field: io::Result<u64>) -> Result<u64, Fault> {
    records.number(key)?.or(field.ok()).ok_or(BAD_NUMBER)
}

fn path(record: Option<&[u8]>, long: &Option<Vec<u8>>, field: &[u8]) -> PathBuf {
    let long = long.as_deref().map(|name| name.strip_suffix(b"\0").unwrap_or(name));
    OsStr::from_bytes(record.or(long).unwrap_or(field)).into()
}
