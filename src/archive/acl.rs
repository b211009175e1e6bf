//! ACLs as GNU tar and bsdtar write them, in text, turned into the attributes that Linux keeps them in.
//!
//! See acl(5) for the text, and `include/uapi/linux/posix_acl_xattr.h` for the attribute.

use std::collections::BTreeMap;

use rustix::fs::Mode;

use super::pax::{self, Records};
use super::{Attributes, Fault};

const VERSION: u32 = 2;
const OWNER: u16 = 1;
pub const USER: u16 = 2;
const OWNING_GROUP: u16 = 4;
pub const GROUP: u16 = 8;
const MASK: u16 = 16;
const OTHER: u16 = 32;
const NO_ID: u32 = u32::MAX;

const MAX_NAMES: usize = 4096;
const MAX_NAME_BYTES: usize = 256;
const MALFORMED: Fault = Fault::Corrupt("an ACL is malformed");

/// The ids of the users and groups that have owned a member so far. GNU tar writes only names into an ACL, and this
/// machine may have other ids for them.
#[derive(Default)]
pub struct Names(BTreeMap<(u16, Vec<u8>), u32>);

impl Names {
    /// `tag` is [`USER`] or [`GROUP`].
    pub fn learn(&mut self, tag: u16, name: Option<&[u8]>, id: u32) {
        if let Some(name) = name.filter(|name| name.len() <= MAX_NAME_BYTES && self.0.len() < MAX_NAMES) {
            self.0.insert((tag, name.to_vec()), id);
        }
    }

    fn id(&self, tag: u16, name: &[u8]) -> Result<u32, Fault> {
        let known = pax::number(name).or_else(|| self.0.get(&(tag, name.to_vec())).copied());
        known.or((name == b"root").then_some(0)).ok_or_else(|| Fault::NameInAcl(format!("{:.64}", text(name))))
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// Rights by tag and id, which is the order that the kernel asks for.
type Entries = BTreeMap<(u16, u32), u16>;

/// Adds the ACLs that the member has only as text.
pub fn add(attributes: &mut Attributes, records: &Records, names: &Names) -> Result<(), Fault> {
    let kinds =
        [("SCHILY.acl.access", c"system.posix_acl_access"), ("SCHILY.acl.default", c"system.posix_acl_default")];
    for (key, name) in kinds {
        let is_there = attributes.extended.iter().any(|(other, _)| **other == *name);
        let Some(text) = records.get(key).filter(|_| !is_there) else { continue };
        let entries = parse(text, names)?;
        match (key.ends_with("access"), entries.get(&(MASK, NO_ID))) {
            // The mode's bits for the group are the mask. bsdtar puts the group's own rights there.
            (true, Some(mask)) => {
                attributes.mode = attributes.mode.difference(Mode::RWXG) | Mode::from_raw_mode(u32::from(*mask) << 3);
            }
            // It says no more than the mode, so a filesystem without ACLs must not refuse it.
            (true, None) if entries.len() <= 3 => continue,
            _ if entries.is_empty() => continue,
            _ => {}
        }
        let encode = |(&(tag, id), rights): (&(u16, u32), &u16)| {
            [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat()
        };
        let value = VERSION.to_le_bytes().into_iter().chain(entries.iter().flat_map(encode));
        attributes.extended.push((name.into(), value.collect()));
    }
    Ok(())
}

fn parse(text: &[u8], names: &Names) -> Result<Entries, Fault> {
    let lines = text.split(|byte| *byte == b'\n').filter_map(|line| line.split(|byte| *byte == b'#').next());
    let entries = lines.flat_map(|line| line.split(|byte| *byte == b',')).map(<[u8]>::trim_ascii);
    entries.filter(|text| !text.is_empty()).map(|text| entry(text, names)).collect()
}

/// `TAG:NAME:RIGHTS`, to which bsdtar adds `:ID`.
fn entry(text: &[u8], names: &Names) -> Result<((u16, u32), u16), Fault> {
    let fields: Vec<_> = text.splitn(4, |byte| *byte == b':').collect();
    let [tag, name, rights, ref id @ ..] = fields[..] else { return Err(MALFORMED) };
    let named = |tag| names.id(tag, id.first().unwrap_or(&name)).map(|id| (tag, id));
    let whose = match (tag, name) {
        (b"user", b"") => (OWNER, NO_ID),
        (b"user", _) => named(USER)?,
        (b"group", b"") => (OWNING_GROUP, NO_ID),
        (b"group", _) => named(GROUP)?,
        (b"mask", b"") => (MASK, NO_ID),
        (b"other", b"") => (OTHER, NO_ID),
        _ => return Err(MALFORMED),
    };
    let [read @ (b'r' | b'-'), write @ (b'w' | b'-'), run @ (b'x' | b'-')] = *rights else { return Err(MALFORMED) };
    Ok((whose, [read, write, run].iter().fold(0, |bits, right| bits << 1 | u16::from(*right != b'-'))))
}
