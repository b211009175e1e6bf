//! A user's own arguments for mkfs.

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

    /// `always`, then these options if there are any and `otherwise` if not.
    pub(super) fn after<'a>(&'a self, always: &[&'a str], otherwise: &[&'a str]) -> Vec<&'a str> {
        let given: Vec<_> = self.0.iter().map(String::as_str).collect();
        // mkfs.xfs refuses an option that is given twice.
        let always = always.iter().filter(|word| !word.starts_with('-') || word.len() > 2 || !given.contains(word));
        always.chain(if given.is_empty() { otherwise } else { &given }).copied().collect()
    }
}
