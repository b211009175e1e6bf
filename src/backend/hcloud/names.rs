//! What a volume is called at Hetzner, which takes fewer names than CSI does.

use super::Labels;
use super::labels::{OWN_PREFIX, is_word};
use super::model::Volume;
use crate::volume::{Name, digest};

const MAX_BYTES: usize = 64;
const DIGEST_BYTES: usize = 32;
/// In hexadecimal, this many fit in a label's value.
const BYTES_PER_LABEL: usize = 31;

/// The name itself if Hetzner takes it, and otherwise its start and a digest of all of it.
pub fn cloud_name(name: &Name) -> String {
    let name = name.as_str();
    if name.len() <= MAX_BYTES && is_word(name) {
        return name.to_owned();
    }
    let start = name.trim_start_matches(|c: char| !c.is_ascii_alphanumeric()).chars();
    let legal = |c: char| if c.is_ascii_alphanumeric() || "_.".contains(c) { c } else { '-' };
    match start.take(MAX_BYTES - DIGEST_BYTES - 1).map(legal).collect::<String>() {
        start if start.is_empty() => digest(name),
        start => format!("{start}-{}", digest(name)),
    }
}

/// Someone can ask for the very name that was derived from another. So a volume whose name ends like a digest has labels
/// that say what was asked for.
pub fn record(name: &Name, labels: &mut Labels) {
    if cloud_name(name).bytes().rev().take_while(u8::is_ascii_hexdigit).count() >= DIGEST_BYTES {
        for (index, part) in name.as_str().as_bytes().chunks(BYTES_PER_LABEL).enumerate() {
            labels.set(&label(index), &hex::encode(part));
        }
    }
}

fn label(index: usize) -> String {
    format!("{OWN_PREFIX}name.{index}")
}

impl Volume {
    /// The name that a user knows it by.
    pub fn own_name(&self) -> String {
        self.recorded_name().map_or_else(|| self.name.clone(), |name| name.as_str().to_owned())
    }

    /// For a volume that has the [`cloud_name`] of `name`. Long names were shortened before they were recorded.
    pub fn was_made_for(&self, name: &Name) -> bool {
        match self.recorded_name() {
            Some(recorded) => recorded == *name,
            None => self.name == name.as_str() || name.as_str().len() > MAX_BYTES,
        }
    }

    /// The record no longer counts once the volume is renamed.
    fn recorded_name(&self) -> Option<Name> {
        let parts = (0..).map_while(|index| self.labels.get(&label(index)));
        let bytes = hex::decode(parts.map(String::as_str).collect::<String>()).ok()?;
        String::from_utf8(bytes).ok()?.parse().ok().filter(|name| cloud_name(name) == self.name)
    }
}
