//! One member, from its header and the extensions before it.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::{self, FileType, Mode, Timespec};
use tar::{EntryType, Header};

use super::acl::{self, Names};
use super::pax::{Records, SPARSE_MAP};
use super::{Attributes, BLOCK, Block, Content, Fault, Layout, Member, sparse};

pub const BAD_NUMBER: Fault = Fault::Corrupt("a header has a bad number");

/// GNU's kinds of member: the archive's own name, and a directory with the list of its entries.
pub const VOLUME_LABEL: u8 = b'V';
const LISTED_DIRECTORY: u8 = b'D';

/// Those of extended attributes on Linux. An archive from macOS has others, such as `com.apple.provenance`.
const NAMESPACES: [&[u8]; 5] = [b"user.", b"trusted.", b"security.", b"system.", b"btrfs."];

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
    mut next: impl FnMut() -> io::Result<Block>,
) -> io::Result<Member> {
    let size = number(records, "size", header.entry_size())?;
    let name = path(records.get("GNU.sparse.name").or(records.get("path")), long_name, &header.path_bytes());
    let target = || path(records.get("linkpath"), long_link, &header.link_name_bytes().unwrap_or_default());
    let device = || {
        let numbers = header.device_major().ok().flatten().zip(header.device_minor().ok().flatten());
        numbers.map(|(major, minor)| Content::Special(fs::makedev(major, minor))).ok_or(BAD_NUMBER)
    };
    let (kind, content) = match header.entry_type() {
        // The format v7 has no kind for directories.
        EntryType::Regular if size == 0 && is_v7(header) && name.as_os_str().as_bytes().ends_with(b"/") => {
            (FileType::Directory, Content::Directory)
        }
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
        kind if kind.as_byte() == LISTED_DIRECTORY => {
            (0..size.div_ceil(BLOCK as u64)).try_for_each(|_| next().map(drop))?;
            (FileType::Directory, Content::Directory)
        }
        _ => return Err(Fault::Unsupported("a member of an unknown kind, as the later part of a split one has").into()),
    };
    Ok(Member { path: name, content, attributes: attributes(kind, header, records)? })
}

fn is_v7(header: &Header) -> bool {
    header.as_ustar().is_none() && header.as_gnu().is_none()
}

fn file(records: &Records, size: u64, next: impl FnMut() -> io::Result<Block>) -> io::Result<Content> {
    let length = records.number("GNU.sparse.realsize")?.or(records.number("GNU.sparse.size")?);
    Ok(Content::File(match (records.number("GNU.sparse.major")?, length) {
        (Some(1), Some(length)) => sparse::read(length, size, next)?,
        (None | Some(0), Some(length)) => sparse::parse(length, size, records.get(SPARSE_MAP).unwrap_or_default())?,
        _ if records.keys().any(|key| key.starts_with(b"GNU.sparse.")) => {
            return Err(Fault::Unsupported("an unknown kind of sparse file").into());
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

/// Makes the attributes of another program's member into those that Linux keeps.
pub fn adapt(attributes: &mut Attributes, header: &Header, records: &Records, names: &mut Names) -> Result<(), Fault> {
    attributes.extended.retain(|(name, _)| NAMESPACES.iter().any(|start| name.to_bytes().starts_with(start)));
    names.learn(acl::USER, records.get("uname").or(header.username_bytes()), attributes.owner);
    names.learn(acl::GROUP, records.get("gname").or(header.groupname_bytes()), attributes.group);
    acl::add(attributes, records, names)
}

fn number(records: &Records, key: &str, field: io::Result<u64>) -> Result<u64, Fault> {
    records.number(key)?.or(field.ok()).ok_or(BAD_NUMBER)
}

fn path(record: Option<&[u8]>, long: &Option<Vec<u8>>, field: &[u8]) -> PathBuf {
    let long = long.as_deref().map(|name| name.strip_suffix(b"\0").unwrap_or(name));
    OsStr::from_bytes(record.or(long).unwrap_or(field)).into()
}
