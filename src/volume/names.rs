//! Names and ids, checked once as they arrive.

use std::fmt;
use std::str::FromStr;

use ring::digest::SHA256;

use super::{Error, Result};

/// The specification's limit for a string field.
const MAX_BYTES: usize = 128;
const MAX_NODE_ID_BYTES: usize = 256;
/// The limit for a topology value, which Kubernetes stores as a label.
const MAX_LABEL_BYTES: usize = 63;

/// 128 bits of the SHA-256 of `text`, as 32 hexadecimal digits.
pub fn digest(text: &str) -> String {
    hex::encode(&ring::digest::digest(&SHA256, text.as_bytes()).as_ref()[..16])
}

fn check(field: &'static str, text: &str, max_bytes: usize, is_banned: fn(char) -> bool) -> Result<()> {
    let problem = if text.trim().is_empty() {
        return Err(Error::Missing(field));
    } else if text.len() > max_bytes {
        format!("is {} bytes long; shorten it to {max_bytes} or fewer", text.len())
    } else if text.contains(is_banned) {
        "has a control character in it; remove that".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::BadField { field, problem })
}

macro_rules! id_type {
    ($(#[$doc:meta])* $name:ident, $field:literal, $max_bytes:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
        pub struct $name(String);

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                check($field, text.trim(), $max_bytes, char::is_control).map(|()| Self(text.trim().to_owned()))
            }
        }

        impl $name {
            /// For an id that a backend puts together from parts that it has checked.
            pub fn made(text: String) -> Self {
                Self(text)
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

id_type!(
    /// Only its backend knows what is inside.
    VolumeId, "volume_id", MAX_BYTES
);
id_type!(
    /// Only its backend knows what is inside.
    SnapshotId, "snapshot_id", MAX_BYTES
);
id_type!(
    /// What the orchestrator calls a node.
    NodeId, "node id", MAX_NODE_ID_BYTES
);

/// The name of a volume or snapshot. It is an idempotency key, so it is kept exactly as given.
#[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Name(String);

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        check("name", text, MAX_BYTES, |c| c.is_control() && !"\t\n\r".contains(c)).map(|()| Self(text.to_owned()))
    }
}

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A node's id in a form that fits in a topology value and in a volume id. Most ids are their own label.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct NodeLabel(String);

impl NodeLabel {
    pub fn parse(text: &str) -> Option<Self> {
        let alphanumeric = |c: char| c.is_ascii_alphanumeric();
        let fits = text.len() <= MAX_LABEL_BYTES && text.chars().all(fits_in_label);
        (fits && text.starts_with(alphanumeric) && text.ends_with(alphanumeric)).then(|| Self(text.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for NodeLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl NodeId {
    pub fn label(&self) -> NodeLabel {
        NodeLabel::parse(self.as_str()).unwrap_or_else(|| {
            let kept = self.0.chars().filter(|&c| fits_in_label(c)).skip_while(|c| !c.is_ascii_alphanumeric());
            let start: String = kept.take(MAX_LABEL_BYTES - 13).chain(['-']).collect();
            NodeLabel(format!("{}{}", start.trim_start_matches('-'), &digest(&self.0)[..12]))
        })
    }
}

fn fits_in_label(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_node_has_a_valid_label_of_its_own(text in "[^\\p{C}\\s]{1,60}|[a-z.-]{60,250}") {
            let label = |text: &str| text.parse::<NodeId>().unwrap().label();
            prop_assert_eq!(NodeLabel::parse(label(&text).as_str()), Some(label(&text)));
            prop_assert_ne!(label(&text), label(&format!("{text}x")));
        }

        #[test]
        fn an_id_pasted_with_whitespace_is_the_same_id(text in "[!-~]{1,128}") {
            prop_assert_eq!(format!(" {text}\r\n").parse::<VolumeId>().unwrap().0, text);
        }
    }
}
