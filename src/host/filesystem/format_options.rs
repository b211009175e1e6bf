//! A user's own arguments for mkfs. They add to stowage's, and win where the two differ.

use std::fs;

/// The only files that an argument may name: the feature sets that xfsprogs ships.
const XFS_PRESETS: &str = "options=/usr/share/xfsprogs/mkfs/";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct FormatOptions(Vec<String>);

impl FormatOptions {
    pub const SYNTAX: &str = "options for mkfs, quoted as in a shell, that start with a dash and name no path";

    /// No shell runs. A slash is refused, since a path could make mkfs write to another device. This catches mistakes
    /// but is no security boundary: mkfs still accepts a file name in its working folder.
    pub fn parse(text: &str) -> Option<Self> {
        let words = shlex::split(&text.replace('\r', " "))?;
        let names_path = |word: &String| word.strip_prefix(XFS_PRESETS).unwrap_or(word).contains(['/', '\0']);
        // A word that follows no option would be taken for the device.
        let is_operand = |pair: &[String]| !pair[0].starts_with('-') && !pair[1].starts_with('-') || pair[0] == "--";
        let starts_well = words.first().is_none_or(|first| first.starts_with('-'));
        (starts_well && !words.iter().any(names_path) && !words.windows(2).any(is_operand)).then_some(Self(words))
    }

    /// `defaults`, then these options. Each default is a flag with its value, if it has one. A flag in `once` is one
    /// that mkfs refuses to be given twice, so its default gives way.
    pub(super) fn after<'a>(&'a self, defaults: &[&'a str], once: &[&str]) -> Vec<&'a str> {
        let is_given = |flag: &str| self.0.iter().any(|word| word.starts_with(flag));
        let stays = |default: &&str| !once.iter().any(|flag| default.starts_with(flag) && is_given(flag));
        defaults.iter().copied().filter(stays).chain(self.0.iter().map(String::as_str)).collect()
    }

    /// The values of a flag such as `-E`, and the options that remain without it.
    pub(super) fn take(&self, flag: &str) -> (Vec<&str>, Self) {
        let (mut values, mut rest, mut words) = (Vec::new(), Vec::new(), self.0.iter());
        while let Some(word) = words.next() {
            match word.strip_prefix(flag) {
                Some("") => values.extend(words.next().map(String::as_str)),
                Some(value) => values.push(value),
                None => rest.push(word.clone()),
            }
        }
        (values, Self(rest))
    }

    /// Whether these options, or a preset that they name, give a setting, such as `nrext64` in `-i nrext64=1`.
    pub(super) fn sets(&self, flag: &str, setting: &str) -> bool {
        let has_it =
            |list: &str| list.split([',', '\n']).any(|item| item.split('=').next().map(str::trim) == Some(setting));
        let preset = |value: &str| fs::read_to_string(value.strip_prefix("options=")?).ok();
        self.take(flag).0.into_iter().any(has_it)
            || self.take("-c").0.into_iter().filter_map(preset).any(|text| has_it(&text))
    }
}
