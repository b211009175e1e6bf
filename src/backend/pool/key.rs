//! The name of a volume's or snapshot's folder, and the id that carries it.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::volume::{Name, NodeLabel, digest};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shelf {
    Volumes,
    Snapshots,
}

impl Shelf {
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
    shelf: Shelf,
    digest: String,
}

impl Key {
    pub fn new(shelf: Shelf, name: &Name) -> Self {
        Self { shelf, digest: digest(name.as_str()) }
    }

    pub fn parse(shelf: Shelf, text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        let digest = text.strip_prefix(shelf.prefix())?;
        let well_formed = digest.len() == 32 && digest.bytes().all(|byte| byte.is_ascii_hexdigit());
        well_formed.then(|| Self { shelf, digest: digest.to_owned() })
    }

    pub fn parse_any(text: &str) -> Option<Self> {
        Self::parse(Shelf::Volumes, text).or_else(|| Self::parse(Shelf::Snapshots, text))
    }

    /// Stands for the pool's marker among the locks.
    pub fn of_marker() -> Self {
        Self { shelf: Shelf::Snapshots, digest: "0".repeat(32) }
    }

    /// Splits an id: `<key>@<node>`, or in a shared pool the key alone. `None` for an id that no pool gave out.
    pub fn from_id(shelf: Shelf, id: &str) -> Option<(Self, Option<NodeLabel>)> {
        match id.split_once('@') {
            Some((key, node)) => Some((Self::parse(shelf, key)?, Some(NodeLabel::parse(node)?))),
            None => Some((Self::parse(shelf, id)?, None)),
        }
    }

    pub fn id(&self, owner: Option<&NodeLabel>) -> String {
        owner.map_or_else(|| self.to_string(), |node| format!("{self}@{node}"))
    }

    pub fn shelf(&self) -> Shelf {
        self.shelf
    }

    /// The folder's path within the pool.
    pub fn path(&self) -> PathBuf {
        Path::new(self.shelf.folder()).join(self.to_string())
    }

    /// The byte of the pool's lock file that stands for this key. Every release must compute the same.
    pub fn lock_offset(&self) -> i64 {
        let number = self.digest.chars().take(14).filter_map(|c| c.to_digit(16)).fold(0, |n, d| n << 4 | i64::from(d));
        number << 1 | i64::from(self.shelf == Shelf::Snapshots)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.shelf.prefix(), self.digest)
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
            let (key, node) = (Key::new(Shelf::Volumes, &name.parse().unwrap()), node.parse::<NodeId>().unwrap().label());
            let id: VolumeId = key.id(Some(&node)).parse().unwrap();
            prop_assert_eq!(Key::from_id(Shelf::Snapshots, id.as_str()), None);
            prop_assert_eq!(Key::from_id(Shelf::Volumes, id.as_str()), Some((key, Some(node))));
        }

        #[test]
        fn no_id_leads_out_of_its_shelf(id in "vol-[0-9a-f]{29}([0-9a-f]{3}|/\\.\\.|\\PC{0,4})@[a-z./]{1,3}") {
            if let Some((key, _)) = Key::from_id(Shelf::Volumes, &id) {
                let path = key.path();
                let parts: Vec<_> = path.components().collect();
                prop_assert!(matches!(parts[..], [Component::Normal(_), Component::Normal(_)]));
            }
        }
    }
}
