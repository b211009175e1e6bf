//! The records of an extended header: `LENGTH KEY=VALUE\n`, where the value is any bytes.
//!
//! See <https://pubs.opengroup.org/onlinepubs/9699919799/utilities/pax.html#tag_20_92_13_03>.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;
use rustix::fs::Timespec;

use super::Fault;

const XATTR: &[u8] = b"SCHILY.xattr.";
const BSD_XATTR: &[u8] = b"LIBARCHIVE.xattr.";
pub const SPARSE_MAP: &str = "GNU.sparse.map";
/// What a global header may set for all members, and how the keys start that only a member's own header may have.
const SHARED_KEYS: [&[u8]; 5] = [b"uid", b"gid", b"uname", b"gname", b"mtime"];
const OWN_KEYS: [&[u8]; 7] = [b"path", b"linkpath", b"size", b"GNU.sparse.", b"SCHILY.acl.", XATTR, BSD_XATTR];
const MAX_SHARED_BYTES: usize = 256;
const NANOSECONDS: i128 = 1_000_000_000;
const MALFORMED: Fault = Fault::Corrupt("an extended header is malformed");

#[derive(Default)]
pub struct Records(BTreeMap<Vec<u8>, Vec<u8>>);

impl Records {
    pub fn parse(mut bytes: &[u8]) -> Result<Self, Fault> {
        let mut records = Self::default();
        while !bytes.is_empty() {
            let mut take = || {
                let (digits, _) = split_at(bytes, b' ')?;
                let (record, rest) = bytes.split_at_checked(number(digits)?)?;
                bytes = rest;
                split_at(record.get(digits.len() + 1..)?.strip_suffix(b"\n")?, b'=')
            };
            let (key, value) = take().ok_or(MALFORMED)?;
            match key {
                // The sparse format 0.0 repeats these, where 0.1 has one list.
                b"GNU.sparse.offset" | b"GNU.sparse.numbytes" => {
                    records.0.entry(SPARSE_MAP.into()).or_default().extend([value, b","].concat());
                }
                _ => records.set(key, value),
            }
        }
        Ok(records)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (key, value) in &self.0 {
            // The length counts its own digits.
            let (rest, digits) = (key.len() + value.len() + 3, |length: usize| length.to_string().len());
            let length = rest + digits(rest + digits(rest));
            bytes.extend([format!("{length} ").as_bytes(), key, b"=", value, b"\n"].concat());
        }
        bytes
    }

    pub fn set(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        self.0.insert(key.as_ref().to_vec(), value.as_ref().to_vec());
    }

    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.0.get(key.as_bytes()).map(Vec::as_slice)
    }

    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.0.keys().map(Vec::as_slice)
    }

    pub fn number(&self, key: &str) -> Result<Option<u64>, Fault> {
        self.get(key).map(|digits| number(digits).ok_or(MALFORMED)).transpose()
    }

    pub fn set_time(&mut self, key: &str, time: Timespec) {
        let total = i128::from(time.tv_sec) * NANOSECONDS + i128::from(time.tv_nsec);
        let sign = if total < 0 { "-" } else { "" };
        self.set(key, format!("{sign}{}.{:09}", total.abs() / NANOSECONDS, total.abs() % NANOSECONDS));
    }

    pub fn time(&self, key: &str) -> Result<Option<Timespec>, Fault> {
        let parse = |text: &[u8]| {
            let (seconds, fraction) = split_at(text, b'.').unwrap_or((text, b""));
            let total: i128 = number(&[seconds, &[fraction, b"000000000"].concat()[..9]].concat())?;
            let (seconds, nanoseconds) = (total.div_euclid(NANOSECONDS), total.rem_euclid(NANOSECONDS));
            Some(Timespec { tv_sec: seconds.try_into().ok()?, tv_nsec: nanoseconds.try_into().ok()? })
        };
        self.get(key).map(|text| parse(text).ok_or(MALFORMED)).transpose()
    }

    /// GNU tar escapes the two bytes that would make the name ambiguous.
    pub fn set_xattr(&mut self, name: &CStr, value: &[u8]) {
        let escaped = name.to_bytes().iter().flat_map(|byte| match byte {
            b'%' => b"%25".as_slice(),
            b'=' => b"%3D".as_slice(),
            other => std::slice::from_ref(other),
        });
        self.set(XATTR.iter().chain(escaped).copied().collect::<Vec<_>>(), value);
    }

    pub fn xattrs(&self) -> Result<Vec<(CString, Vec<u8>)>, Fault> {
        let named = |prefix: &'static [u8]| {
            self.0.iter().filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?, value)))
        };
        // bsdtar writes each in both forms, and escapes more of the name than GNU tar would undo.
        let has_twin = |name: &[u8]| self.0.contains_key(&[BSD_XATTR, name].concat());
        let of_gnu = named(XATTR).filter(|(name, _)| !has_twin(name));
        let of_gnu = of_gnu.map(|(name, value)| (unescape(name, |byte| b"%=".contains(&byte)), Some(value.clone())));
        let of_bsd = named(BSD_XATTR).map(|(name, value)| (unescape(name, |_| true), BASE64.decode(value).ok()));
        of_gnu.chain(of_bsd).map(|(name, value)| CString::new(name).ok().zip(value).ok_or(MALFORMED)).collect()
    }

    /// Takes from a global header what is to apply to all later members. Like tar, it passes over unknown keys.
    pub fn update_global(&mut self, header: &Self) -> Result<(), Fault> {
        for (key, value) in &header.0 {
            let is_shared = SHARED_KEYS.contains(&&key[..]);
            if is_shared && value.is_empty() {
                self.0.remove(key);
            } else if is_shared && value.len() <= MAX_SHARED_BYTES {
                self.set(key, value);
            } else if is_shared || OWN_KEYS.iter().any(|start| key.starts_with(start)) {
                return Err(Fault::Unsupported("global attributes"));
            }
        }
        Ok(())
    }

    pub fn inherit(&mut self, global: &Self) {
        for (key, value) in &global.0 {
            self.0.entry(key.clone()).or_insert_with(|| value.clone());
        }
    }
}

/// Undoes each `%XX` that stands for a byte which the writer escapes.
fn unescape(mut name: &[u8], is_escaped: fn(u8) -> bool) -> Vec<u8> {
    let mut plain = Vec::new();
    while let [first, rest @ ..] = name {
        let escaped = rest.get(..2).filter(|_| *first == b'%').and_then(|digits| hex::decode(digits).ok()?.pop());
        let (byte, rest) = escaped.filter(|byte| is_escaped(*byte)).map_or((*first, rest), |byte| (byte, &rest[2..]));
        plain.push(byte);
        name = rest;
    }
    plain
}

pub fn number<T: FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn split_at(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let position = bytes.iter().position(|byte| *byte == separator)?;
    Some((&bytes[..position], &bytes[position + 1..]))
}
