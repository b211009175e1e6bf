//! The name of a volume's or snapshot's folder, and the id that carries it.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::volume::{ContentSource, Name, NodeLabel, digest};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EntryKind {
    Volumes,
    Snapshots,
}

impl EntryKind {
    pub fn of(source: &ContentSource) -> Self {
        match source {
            ContentSource::Volume(_) => Self::Volumes,
            ContentSource::Snapshot(_) => Self::Snapshots,
        }
    }

    pub fn folder(self) -> &'static str {
        match self {
            Self::Volumes => "volumes",
            Self::Snapshots => "snapshots",
        }
    }

    fn prefix(self) -> &'static str {
        match self {
            Self::Volumes => "vol-",
            Self::Snapshots => "snap-",
        }
    }
}

/// A digest of the name, so that a retry finds its volume without a scan and no user's text becomes a path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub kind: EntryKind,
    digest: String,
}

impl Key {
    pub fn new(kind: EntryKind, name: &Name) -> Self {
        Self { kind, digest: digest(name.as_str()) }
    }

    /// For something that never leaves `tmp`.
    pub fn random(kind: EntryKind) -> crate::host::Result<Self> {
        Ok(Self { kind, digest: digest(&crate::host::random_name()?) })
    }

    pub fn parse(kind: EntryKind, text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        let digest = text.strip_prefix(kind.prefix())?;
        let well_formed = digest.len() == 32 && digest.bytes().all(|byte| byte.is_ascii_hexdigit());
        well_formed.then(|| Self { kind, digest: digest.to_owned() })
    }

    pub fn of_volume(text: &str) -> Option<Self> {
        Self::parse(EntryKind::Volumes, text)
    }

    pub fn parse_any(text: &str) -> Option<Self> {
        Self::of_volume(text).or_else(|| Self::parse(EntryKind::Snapshots, text))
    }

    /// The volume that a path below `volumes/` leads into.
    pub fn of_volume_in(path: &Path) -> Option<Self> {
        Self::of_volume(path.iter().next()?.to_str()?)
    }

    /// The key that locks the pool's marker.
    pub fn of_marker() -> Self {
        Self { kind: EntryKind::Snapshots, digest: "0".repeat(32) }
    }

    /// Splits an id: `<key>@<node>`, or in a shared pool the key alone. `None` for an id that no pool gave out.
    pub fn from_id(kind: EntryKind, id: &str) -> Option<(Self, Option<NodeLabel>)> {
        match id.split_once('@') {
            Some((key, node)) => Some((Self::parse(kind, key)?, Some(NodeLabel::parse(node)?))),
            None => Some((Self::parse(kind, id)?, None)),
        }
    }

    /// The key of any volume's or snapshot's id.
    pub fn in_id(id: &str) -> Option<Self> {
        Self::parse_any(id.split('@').next()?)
    }

    /// The node that the id of a local volume or snapshot names.
    pub fn node_in(id: &str) -> Option<NodeLabel> {
        [EntryKind::Volumes, EntryKind::Snapshots].into_iter().find_map(|kind| Self::from_id(kind, id)?.1)
    }

    pub fn id(&self, owner: Option<&NodeLabel>) -> String {
        owner.map_or_else(|| self.to_string(), |node| format!("{self}@{node}"))
    }

    /// The folder's path within the pool.
    pub fn path(&self) -> PathBuf {
        Path::new(self.kind.folder()).join(self.to_string())
    }

    /// The byte of the pool's lock file that stands for this key. Every release must compute the same.
    pub fn lock_offset(&self) -> i64 {
        let number = self.digest.chars().take(14).filter_map(|c| c.to_digit(16)).fold(0, |n, d| n << 4 | i64::from(d));
        number << 1 | i64::from(self.kind == EntryKind::Snapshots)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.kind.prefix(), self.digest)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Component;

    use proptest::prelude::*;

    use super::*;
    use crate::seeded;
    use crate::volume::{NodeId, VolumeId};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_name_on_any_node_gives_an_id_that_reads_back(
            name in "[^\\p{C}\\s]{1,30}|(\\.\\./){1,9}",
            node in "[^\\p{C}\\s]{1,60}|[a-z.]{60,250}",
        ) {
            let (key, node) = (Key::new(EntryKind::Volumes, &name.parse().unwrap()), node.parse::<NodeId>().unwrap().label());
            let id: VolumeId = key.id(Some(&node)).parse().unwrap();
            prop_assert_eq!(Key::from_id(EntryKind::Snapshots, id.as_str()), None);
            prop_assert_eq!(Key::from_id(EntryKind::Volumes, id.as_str()), Some((key, Some(node))));
        }

        #[test]
        fn no_id_leads_out_of_its_folder(id in "vol-[0-9a-f]{29}([0-9a-f]{3}|/\\.\\.|\\PC{0,4})@[a-z./]{1,3}") {
            if let Some((key, _)) = Key::from_id(EntryKind::Volumes, &id) {
                let path = key.path();
                let parts: Vec<_> = path.components().collect();
                prop_assert!(matches!(parts[..], [Component::Normal(_), Component::Normal(_)]));
            }
        }
    }
}
