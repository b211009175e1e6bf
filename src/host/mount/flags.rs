//! Mount flags as users write them, split into those of the mount and those of the filesystem.

use std::fmt;

use rustix::mount::MountAttrFlags as Attr;

/// The flags that each mount has for itself, with the word that sets each and the word that clears it.
const SWITCHES: [(&str, &str, Attr); 6] = [
    ("ro", "rw", Attr::MOUNT_ATTR_RDONLY),
    ("nosuid", "suid", Attr::MOUNT_ATTR_NOSUID),
    ("nodev", "dev", Attr::MOUNT_ATTR_NODEV),
    ("noexec", "exec", Attr::MOUNT_ATTR_NOEXEC),
    ("nodiratime", "diratime", Attr::MOUNT_ATTR_NODIRATIME),
    ("nosymfollow", "symfollow", Attr::MOUNT_ATTR_NOSYMFOLLOW),
];

/// Words for mount(8) and fstab, which the kernel never sees.
const NO_EFFECT: &str = "defaults auto noauto nofail _netdev nouser comment bind loop silent loud iversion noiversion";

/// Words that would mount something other than the volume, or change how the mount propagates.
const FORBIDDEN: &str = "remount move rbind shared rshared slave rslave private rprivate unbindable runbindable \
    source device logdev rtdev journal_dev journal_path subvol subvolid";

/// Options of ext4, xfs, btrfs and SELinux, without any "no" prefix. A directory volume has no filesystem to check its
/// options, so this list tells them from a misspelt `noexec`.
const OF_FILESYSTEMS: &str = "acl allocsize align async attr2 auto_da_alloc autodefrag barrier block_validity commit \
    compress compress-force context data data_err datacow datasum dax defcontext delalloc dioread_lock \
    dioread_nolock dirsync discard errors filestreams flushoncommit fscontext gquota grpid grpquota init_itable \
    inode32 inode64 inode_readahead_blks journal_async_commit journal_checksum journal_ioprio largeio lazytime \
    logbsize logbufs max_batch_time max_inline min_batch_time pquota prjquota quota recovery resgid resuid \
    rootcontext seclabel space_cache ssd ssd_spread stripe sunit swalloc swidth sync thread_pool treelog uquota \
    user_subvol_rm_allowed user_xattr usrquota uuid wsync";

/// Flags may hold secrets, so no message quotes a value.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadFlag {
    #[error("the mount flag {0:?} is not allowed on a volume; remove it")]
    Forbidden(String),
    #[error("the mount flag {0:?} is unknown; correct or remove it")]
    Unknown(String),
    #[error("a mount flag is malformed; write each as name or name=value, and close every quote")]
    Malformed,
}

/// An option for the filesystem, such as `discard` or `commit=30`.
#[derive(Clone, PartialEq)]
pub struct FsOption {
    pub name: String,
    pub value: Option<String>,
}

impl FsOption {
    pub fn flag(name: &str) -> Self {
        Self { name: name.into(), value: None }
    }

    /// As [`MountFlags::parse`] reads it. The value may be a secret.
    pub fn spelt(&self) -> String {
        self.value.as_ref().map_or_else(|| self.name.clone(), |value| format!("{}=\"{value}\"", self.name))
    }
}

impl fmt::Debug for FsOption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// Parsed flags. If two conflict, the later one wins. A flag that is not named is inherited from the mount's source.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(into = "Vec<String>", try_from = "Vec<String>")]
pub struct MountFlags {
    set: Attr,
    clear: Attr,
    access_time: Option<Attr>,
    options: Vec<FsOption>,
}

impl Default for MountFlags {
    fn default() -> Self {
        Self { set: Attr::empty(), clear: Attr::empty(), access_time: None, options: Vec::new() }
    }
}

/// A peer gets only the names of the filesystem's options, which is all that a controller checks.
impl From<MountFlags> for Vec<String> {
    fn from(flags: MountFlags) -> Self {
        flags.options.into_iter().map(|option| option.name).collect()
    }
}

impl TryFrom<Vec<String>> for MountFlags {
    type Error = BadFlag;

    fn try_from(names: Vec<String>) -> Result<Self, BadFlag> {
        Self::parse(&names)
    }
}

impl MountFlags {
    /// Each item is one flag, or several with commas between them.
    pub fn parse<S: AsRef<str>>(items: &[S]) -> Result<Self, BadFlag> {
        let mut flags = Self::default();
        for item in items {
            for word in split_outside_quotes(item.as_ref())? {
                flags.add(word)?;
            }
        }
        Ok(flags)
    }

    fn add(&mut self, word: &str) -> Result<(), BadFlag> {
        let (name, value) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
        let name = name.trim().to_ascii_lowercase();
        let well_formed = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
        if name.is_empty() || !well_formed || word.contains('\0') {
            return Err(BadFlag::Malformed);
        }
        if let Some(&(on, _, attr)) = SWITCHES.iter().find(|(on, off, _)| name == *on || name == *off) {
            if value.is_some() {
                return Err(BadFlag::Malformed);
            }
            self.set.set(attr, name == on);
            self.clear.set(attr, name != on);
            return Ok(());
        }
        match name.as_str() {
            "noatime" => self.access_time = Some(Attr::MOUNT_ATTR_NOATIME),
            "relatime" | "atime" | "nostrictatime" => self.access_time = Some(Attr::MOUNT_ATTR_RELATIME),
            "strictatime" | "norelatime" => self.access_time = Some(Attr::MOUNT_ATTR_STRICTATIME),
            _ if listed(NO_EFFECT, &name) || name.starts_with("x-") => {}
            _ if listed(FORBIDDEN, &name) => return Err(BadFlag::Forbidden(name)),
            _ => self.options.push(FsOption { name, value: value.map(|v| v.trim().trim_matches('"').to_owned()) }),
        }
        Ok(())
    }

    /// Catches misspelt flags for a bind mount, where no filesystem would refuse them.
    pub fn check_known(&self) -> Result<(), BadFlag> {
        let known = |name: &str| listed(OF_FILESYSTEMS, name.strip_prefix("no").unwrap_or(name));
        let unknown = self.options.iter().find(|option| !known(&option.name));
        unknown.map_or(Ok(()), |option| Err(BadFlag::Unknown(option.name.clone())))
    }

    pub fn is_read_only(&self) -> bool {
        self.set.contains(Attr::MOUNT_ATTR_RDONLY)
    }

    #[must_use]
    pub fn read_only_if(mut self, wanted: bool) -> Self {
        if wanted {
            self.set |= Attr::MOUNT_ATTR_RDONLY;
            self.clear -= Attr::MOUNT_ATTR_RDONLY;
        }
        self
    }

    /// Merges as if `later` had been written after these flags.
    #[must_use]
    pub fn followed_by(self, later: &Self) -> Self {
        Self {
            set: self.set.difference(later.clear) | later.set,
            clear: self.clear.difference(later.set) | later.clear,
            access_time: later.access_time.or(self.access_time),
            options: [self.options, later.options.clone()].concat(),
        }
    }

    pub fn options(&self) -> &[FsOption] {
        &self.options
    }

    /// Whether a mount that shows these options in the mount table is what the flags ask for.
    pub fn hold_for(&self, shown: &str) -> bool {
        let has = |word: &str| shown.split(',').any(|option| option == word);
        let switches_hold = SWITCHES
            .iter()
            .all(|&(on, _, attr)| if has(on) { !self.clear.contains(attr) } else { !self.set.contains(attr) });
        let access_time_holds = match self.access_time {
            None => true,
            Some(Attr::MOUNT_ATTR_NOATIME) => has("noatime"),
            Some(Attr::MOUNT_ATTR_RELATIME) => has("relatime"),
            Some(_) => !has("noatime") && !has("relatime"),
        };
        switches_hold && access_time_holds && has("ro") == self.is_read_only()
    }

    /// What `mount_setattr` is to set and to clear.
    pub(super) fn attributes(&self) -> (Attr, Attr) {
        let Some(access_time) = self.access_time else { return (self.set, self.clear) };
        (self.set | access_time, self.clear | Attr::MOUNT_ATTR__ATIME)
    }
}

fn listed(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|word| word == name)
}

/// An SELinux context has commas of its own, inside quotes.
fn split_outside_quotes(text: &str) -> Result<Vec<&str>, BadFlag> {
    let mut quoted = false;
    let separates = |c| {
        quoted ^= c == '"';
        !quoted && matches!(c, ',' | '\n')
    };
    let words = text.split(separates).map(str::trim).filter(|word| !word.is_empty()).collect();
    if quoted { Err(BadFlag::Malformed) } else { Ok(words) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn words() -> impl Strategy<Value = Vec<&'static str>> {
        let all = ["ro", "rw", "noexec", "exec", "nosuid", "noatime", "relatime", "discard", "defaults", "commit=5"];
        prop::collection::vec(prop::sample::select(all.to_vec()), 0..8)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn case_spaces_and_commas_change_nothing(words in words()) {
            let typed = format!(" {}\r\n", words.join(" , ").to_uppercase());
            prop_assert_eq!(MountFlags::parse(&[typed]).unwrap(), MountFlags::parse(&words).unwrap());
        }

        #[test]
        fn the_last_of_ro_and_rw_holds(words in words()) {
            let last = words.iter().rfind(|word| matches!(**word, "ro" | "rw"));
            let flags = MountFlags::parse(&words).unwrap();
            prop_assert_eq!(flags.is_read_only(), last == Some(&"ro"));
            let (set, clear) = flags.read_only_if(true).attributes();
            prop_assert!(set.contains(Attr::MOUNT_ATTR_RDONLY) && !clear.contains(Attr::MOUNT_ATTR_RDONLY));
        }

        #[test]
        fn a_value_is_never_shown(name in "[^,\n]{0,12}|device|ro") {
            let parsed = MountFlags::parse(&[format!("{name}=hunter2")]);
            let checked = parsed.as_ref().map(MountFlags::check_known);
            let shown = format!("{parsed:?} {checked:?}");
            prop_assert!(!shown.contains("hunter2"));
        }
    }

    #[test]
    fn a_quoted_value_keeps_its_commas() {
        let flags = MountFlags::parse(&[r#"context="a:b:s0:c1,c2",ro"#]).unwrap();
        assert_eq!(flags.options()[0].value.as_deref(), Some("a:b:s0:c1,c2"));
        assert!(flags.is_read_only());
    }

    #[test]
    fn a_directory_takes_filesystem_options_but_no_misspelling() {
        assert_eq!(MountFlags::parse(&["discard,nouuid,data=ordered"]).unwrap().check_known(), Ok(()));
        assert_eq!(MountFlags::parse(&["noexce"]).unwrap().check_known(), Err(BadFlag::Unknown("noexce".into())));
    }
}
