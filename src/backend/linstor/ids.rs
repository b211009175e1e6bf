//! The names that LINSTOR takes, and the ids that the upstream driver makes of them.

use std::fmt;
use std::ops::Deref;

use super::UPSTREAM_NAME;
use crate::volume::{Error, Name, Result, SnapshotId, VolumeId};

/// The name of a resource, a resource group or a snapshot.
#[derive(Clone, Debug, PartialEq)]
pub struct ObjectName(String);

impl ObjectName {
    pub fn parse(text: &str) -> Option<Self> {
        let is_valid = (2..=48).contains(&text.len())
            && text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && text.contains(|c: char| c.is_ascii_alphabetic())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
            && text != "all";
        is_valid.then(|| Self(text.to_owned()))
    }

    /// The name itself if LINSTOR takes it, and otherwise a hash of it.
    pub fn for_request(prefix: &str, name: &Name) -> Self {
        Self::parse(name.as_str()).unwrap_or_else(|| Self::hashed(prefix, UPSTREAM_NAME, name.as_str()))
    }

    /// A version 5 UUID, except that upstream gives it any text as its namespace.
    pub fn hashed(prefix: &str, namespace: &str, text: &str) -> Self {
        let digest =
            ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, [namespace, text].concat().as_bytes());
        let mut bytes = digest.as_ref().to_vec();
        bytes[6] = bytes[6] & 0x0f | 0x50;
        bytes[8] = bytes[8] & 0x3f | 0x80;
        let groups = [0..4, 4..6, 6..8, 8..10, 10..16].map(|range| hex::encode(&bytes[range]));
        Self(format!("{prefix}-{}", groups.join("-")))
    }

    pub fn is_hashed(prefix: &str, name: &str) -> bool {
        let uuid = name.strip_prefix(prefix).and_then(|rest| rest.strip_prefix('-'));
        uuid.is_some_and(|uuid| uuid.len() == 36 && uuid.chars().all(|c| c.is_ascii_hexdigit() || c == '-'))
    }

    /// LINSTOR ignores letter case.
    pub fn is(&self, other: &str) -> bool {
        self.0.eq_ignore_ascii_case(other)
    }
}

impl Deref for ObjectName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}

/// A volume id: `<resource>`, or `<resource>/<number>` in a consistency group.
#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    pub resource: ObjectName,
    pub number: u16,
}

impl Address {
    /// No volume has a malformed id, so that is reported as not found.
    pub fn of(id: &VolumeId) -> Result<Self> {
        Self::parse(id.as_str()).ok_or_else(|| Error::NoVolume(id.clone()))
    }

    fn parse(text: &str) -> Option<Self> {
        let (resource, number) = text.split_once('/').unwrap_or((text, "0"));
        Some(Self { resource: ObjectName::parse(resource)?, number: number.parse().ok()? })
    }

    pub fn id(&self) -> VolumeId {
        VolumeId::made(match self.number {
            0 => self.resource.to_string(),
            number => format!("{}/{number}", self.resource),
        })
    }
}

/// A snapshot id: `<type>://<remote>/<volume id>/<name>`, or from old releases a bare name.
#[derive(Debug, PartialEq)]
pub struct SnapshotAddress {
    pub source: Option<Address>,
    pub name: ObjectName,
    pub remote: Option<Remote>,
}

/// A place that LINSTOR sends snapshots to.
#[derive(Clone, Debug, PartialEq)]
pub struct Remote {
    pub kind: RemoteKind,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RemoteKind {
    S3,
    Linstor,
}

impl RemoteKind {
    /// Parses the type of a snapshot, in lower case. `InCluster` has no remote.
    pub fn parse(text: &str) -> Option<Option<Self>> {
        match text {
            "incluster" => Some(None),
            "s3" => Some(Some(Self::S3)),
            "linstor" => Some(Some(Self::Linstor)),
            _ => None,
        }
    }
}

impl Remote {
    pub const SYNTAX: &str = "a name of letters, digits, dots, dashes and underscores";

    pub fn parse_name(text: &str) -> Option<String> {
        let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        (is_plain && text.contains(|c: char| c.is_ascii_alphanumeric())).then(|| text.to_owned())
    }

    pub fn is_called(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name)
    }
}

impl SnapshotAddress {
    pub fn of(id: &SnapshotId) -> Result<Self> {
        Self::parse(id.as_str()).ok_or_else(|| Error::NoSnapshot(id.clone()))
    }

    pub fn parse(text: &str) -> Option<Self> {
        let Some((scheme, rest)) = text.split_once("://") else {
            return Some(Self { source: None, name: ObjectName::parse(text)?, remote: None });
        };
        let (remote, path) = rest.split_once('/')?;
        let remote = RemoteKind::parse(&scheme.to_lowercase())?.map(|kind| Remote { kind, name: remote.to_owned() });
        let (source, name) = path.rsplit_once('/')?;
        Some(Self { source: Some(Address::parse(source)?), name: ObjectName::parse(name)?, remote })
    }

    pub fn id_for(remote: Option<&Remote>, source: &Address, name: &ObjectName) -> SnapshotId {
        let (scheme, host) = match remote {
            None => ("InCluster", ""),
            Some(Remote { kind: RemoteKind::S3, name }) => ("S3", name.as_str()),
            Some(Remote { kind: RemoteKind::Linstor, name }) => ("Linstor", name.as_str()),
        };
        SnapshotId::made(format!("{scheme}://{host}/{}/{name}", source.id()))
    }

    pub fn number(&self) -> u16 {
        self.source.as_ref().map_or(0, |source| source.number)
    }

    /// A bare name does not say where the snapshot is.
    pub fn may_be_in_s3(&self) -> bool {
        self.remote.as_ref().map_or(self.source.is_none(), |remote| remote.kind == RemoteKind::S3)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_name_gives_ids_that_parse_back(text in "\\PC{1,30}|[a-z-]{2,60}", number: u16) {
            prop_assume!(!text.trim().is_empty());
            let name = text.parse().unwrap();
            let source = Address { resource: ObjectName::for_request("vol", &name), number };
            prop_assert_eq!(&Address::of(&source.id()).unwrap(), &source);
            let name = ObjectName::for_request("snapshot", &name);
            let parsed = SnapshotAddress::of(&SnapshotAddress::id_for(None, &source, &name)).unwrap();
            prop_assert_eq!(parsed, SnapshotAddress { source: Some(source), name, remote: None });
        }
    }
}
