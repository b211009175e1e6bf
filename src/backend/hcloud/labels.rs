//! The labels that a volume gets in the Hetzner console.

use std::collections::BTreeMap;

const MAX_LENGTH: usize = 63;
const MAX_PREFIX_LENGTH: usize = 253;
/// Stowage acts on the labels under this, so a user may not set them.
pub const OWN_PREFIX: &str = "stowage.csi/";
const HETZNERS_PREFIX: &str = "hetzner.cloud/";

/// Hetzner's rule for a volume's name and for each part of a label, but for their lengths.
pub fn is_word(text: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(alphanumeric)
        && text.ends_with(alphanumeric)
        && text.chars().all(|c| alphanumeric(c) || "-_.".contains(c))
}

#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Labels(BTreeMap<String, String>);

impl Labels {
    pub const SYNTAX: &str = "key=value pairs with commas between, each side of letters, digits and -_. only, and no key \
                              under hetzner.cloud/ or stowage.csi/";

    /// Reads `key=value,key=value`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut labels = Self::default();
        for pair in text.split([',', '\n']).map(str::trim).filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            if [OWN_PREFIX, HETZNERS_PREFIX].iter().any(|prefix| key.starts_with(prefix)) {
                return None;
            }
            labels.set(key.trim(), value.trim())?;
        }
        Some(labels)
    }

    /// An over-long value keeps its end, which is the part that tells generated names apart.
    pub fn set(&mut self, key: &str, value: &str) -> Option<()> {
        let value = match value.len().checked_sub(MAX_LENGTH) {
            Some(excess @ 1..) => value.get(excess..)?.trim_start_matches(|c: char| !c.is_ascii_alphanumeric()),
            _ => value,
        };
        let (prefix, name) = key.split_once('/').map_or((None, key), |(prefix, name)| (Some(prefix), name));
        let is_valid = prefix.is_none_or(|prefix| is_word(prefix) && prefix.len() <= MAX_PREFIX_LENGTH)
            && is_word(name)
            && name.len() <= MAX_LENGTH
            && (value.is_empty() || is_word(value));
        is_valid.then(|| drop(self.0.insert(key.to_owned(), value.to_owned())))
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }
}
