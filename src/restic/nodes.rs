//! An entry's attributes as restic stores them, and the names at the top of a backup.

use std::ffi::{CStr, CString};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use rustic_core::repofile::{Metadata, Node, NodeType};
use rustix::fs::{FileType, Mode, Timespec};
use serde::{Deserialize, Serialize};

use crate::host::tree::Attributes;
use crate::volume::{Recipe, Result};

/// A backup has one of the first two, unless its volume had never held anything.
pub const FILES: &str = "data";
pub const IMAGE: &str = "image";
pub const MANIFEST: &str = "volume.json";

/// Go's `fs.FileMode` has these for setuid, setgid and the sticky bit.
const GO_MODES: [(Mode, u32); 3] = [(Mode::SUID, 1 << 23), (Mode::SGID, 1 << 22), (Mode::SVTX, 1 << 20)];
/// Restic's names of extended attributes are text. Any other is stored under this, in hexadecimal.
const ESCAPED: &str = "user.stowage.hex.";
/// The years 1 and 9999, since restic reads no time beyond them.
const SECONDS: std::ops::RangeInclusive<i64> = -62_135_596_800..=253_402_000_000;

/// A field may be added, with a default, and none renamed.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    #[serde(flatten)]
    pub recipe: Recipe,
    /// The inodes of the files that had holes. Restic does not record that, and zeros in any other were written.
    pub sparse: std::collections::BTreeSet<u64>,
}

/// The library has such a type, and does not name it.
#[derive(Serialize, Deserialize)]
struct Extended {
    name: String,
    value: Option<String>,
}

pub fn timestamp(time: Timespec) -> Option<Timestamp> {
    Timestamp::new(time.tv_sec.clamp(*SECONDS.start(), *SECONDS.end()), time.tv_nsec.try_into().ok()?).ok()
}

/// The access time is left out, as restic does, since it would make every folder's listing differ from the last.
pub fn metadata(attributes: &Attributes) -> Result<Metadata> {
    let kind: u32 = match attributes.kind {
        FileType::Directory => 1 << 31,
        FileType::Symlink => 1 << 27,
        FileType::BlockDevice => 1 << 26,
        FileType::CharacterDevice => 1 << 26 | 1 << 21,
        FileType::Fifo => 1 << 25,
        _ => 0,
    };
    let special = GO_MODES.iter().filter(|(bit, _)| attributes.mode.contains(*bit)).fold(0, |all, (_, bit)| all | bit);
    let escape = |name: &CStr| match name.to_str() {
        Ok(text) if !text.starts_with(ESCAPED) => text.to_owned(),
        _ => format!("{ESCAPED}{}", hex::encode(name.to_bytes())),
    };
    let extended =
        |(name, value): &(CString, _)| Extended { name: escape(name), value: Some(BASE64_STANDARD.encode(value)) };
    let mut extended: Vec<_> = attributes.extended.iter().map(extended).collect();
    extended.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(Metadata {
        mode: Some(kind | special | attributes.mode.bits() & 0o777),
        mtime: timestamp(attributes.modified),
        atime: timestamp(attributes.modified),
        uid: Some(attributes.owner),
        gid: Some(attributes.group),
        extended_attributes: serde_json::from_value(serde_json::to_value(extended)?)?,
        ..Metadata::default()
    })
}

/// `None` if the node is malformed.
pub fn attributes(Node { node_type, meta, .. }: &Node) -> Option<Attributes> {
    let (mode, nanoseconds) = (meta.mode.unwrap_or_default(), meta.mtime.unwrap_or_default().as_nanosecond());
    let modified = Timespec {
        tv_sec: nanoseconds.div_euclid(1_000_000_000).try_into().ok()?,
        tv_nsec: nanoseconds.rem_euclid(1_000_000_000).try_into().ok()?,
    };
    let special = GO_MODES.iter().filter(|(_, bit)| mode & bit != 0).map(|(bit, _)| *bit);
    let decode = |Extended { name, value }| {
        let name = name.strip_prefix(ESCAPED).map_or(Some(name.clone().into()), |digits| hex::decode(digits).ok())?;
        Some((CString::new(name).ok()?, BASE64_STANDARD.decode(value.unwrap_or_default()).ok()?))
    };
    let extended: Vec<Extended> = serde_json::from_value(serde_json::to_value(&meta.extended_attributes).ok()?).ok()?;
    Some(Attributes {
        kind: match node_type {
            NodeType::File => FileType::RegularFile,
            NodeType::Dir => FileType::Directory,
            NodeType::Symlink { .. } => FileType::Symlink,
            NodeType::Dev { .. } => FileType::BlockDevice,
            NodeType::Chardev { .. } => FileType::CharacterDevice,
            NodeType::Fifo => FileType::Fifo,
            NodeType::Socket => FileType::Socket,
        },
        mode: special.fold(Mode::from_raw_mode(mode & 0o777), Mode::union),
        // These would mean "leave unchanged".
        owner: meta.uid.filter(|id| *id != u32::MAX).unwrap_or_default(),
        group: meta.gid.filter(|id| *id != u32::MAX).unwrap_or_default(),
        accessed: modified,
        modified,
        extended: extended.into_iter().map(decode).collect::<Option<_>>()?,
    })
}
