//! The parameters of a storage class or a volume specification, on their way to a backend's own struct.

use std::collections::BTreeMap;

use super::{Context, Description, Error, Result};
use crate::host::Owner;

/// Accepts a copy or a backup that shows no single instant.
pub const ALLOW_TORN: &str = "allowTorn";
/// Added by the orchestrator and not by the user.
pub const ORCHESTRATOR_PREFIX: &str = "csi.storage.k8s.io/";

/// Carries the storage class into a volume's record. Every release passes over a name with this prefix.
pub const CLASS_PARAMETER: &str = "csi.storage.k8s.io/stowage/class";

/// Says that the image which a volume is to be filled with is encrypted already.
pub const CIPHERTEXT_PARAMETER: &str = "csi.storage.k8s.io/stowage/ciphertext";

/// Only the Kubernetes controller acts on it, and reads it from the storage class.
pub const MOVE_ON_DRAIN: &str = "moveOnDrain";
/// Which users the NFS server of a volume takes for `nobody`. It reaches the node in the volume's context.
pub const NFS_SQUASH: &str = "nfsSquash";
/// In the context of a local volume for many nodes, whose mounts go through NFS whatever their own access mode. Also
/// in that of an attachment which only lets a node reach the volume's server.
pub const MANY_NODES: &str = "stowage.csi/many-nodes";

/// Names match in any letter case. A backend takes those it knows, then calls [`Self::finish`] to refuse the rest.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
#[serde(transparent)]
pub struct Parameters {
    given: BTreeMap<String, String>,
    #[serde(skip)]
    known: Vec<&'static str>,
    /// Any name may start with this.
    #[serde(skip)]
    optional_prefix: &'static str,
}

impl From<BTreeMap<String, String>> for Parameters {
    fn from(given: BTreeMap<String, String>) -> Self {
        Self { given, ..Self::default() }
    }
}

impl Parameters {
    #[must_use]
    pub fn with_optional_prefix(self, optional_prefix: &'static str) -> Self {
        Self { optional_prefix, ..self }
    }

    /// Drops the parameters with another program's prefix.
    #[must_use]
    pub fn without_foreign(mut self) -> Self {
        let is_own = |key: &str| !self.optional_prefix.is_empty() && after(self.optional_prefix, key).is_some();
        self.given.retain(|key, _| !key.contains('/') || is_own(key));
        self
    }

    /// Its value as it was given. An empty one counts as none.
    pub fn get(&self, name: &str) -> Option<&str> {
        let spellings = self.given.iter().filter(|(key, _)| spells(key, self.optional_prefix, name));
        spellings.map(|(_, value)| value.trim()).find(|value| !value.is_empty())
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.discard(name);
        self.given.insert(name.into(), value.to_string());
    }

    /// Removes a parameter, and says whether it had a value.
    pub fn discard(&mut self, name: &str) -> bool {
        let spellings = self.given.extract_if(.., |key, _| spells(key, self.optional_prefix, name));
        spellings.filter(|(_, value)| !value.trim().is_empty()).count() > 0
    }

    /// Removes and returns the parameters that start with `prefix`, without the prefix.
    pub fn take_under(&mut self, prefix: &str) -> BTreeMap<String, String> {
        let taken = self.given.extract_if(.., |key, _| after(prefix, key).is_some());
        taken.filter_map(|(key, value)| Some((after(prefix, &key)?.to_owned(), value.trim().to_owned()))).collect()
    }

    /// `parse` gets the value trimmed and in lower case. An empty value, which a template may leave, counts as none.
    pub fn take<T>(
        &mut self,
        name: &'static str,
        expected: &'static str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        self.take_exact(name, expected, |text| parse(&text.to_lowercase()))
    }

    /// For a value whose letter case matters.
    pub fn take_exact<T>(
        &mut self,
        name: &'static str,
        expected: &'static str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        self.known.push(name);
        let spellings = self.given.extract_if(.., |key, _| spells(key, self.optional_prefix, name));
        let mut values: Vec<_> = spellings.map(|(_, value)| value.trim().to_owned()).collect();
        values.retain(|value| !value.is_empty());
        values.dedup();
        let bad = |expected| Error::BadParameter { name: name.to_owned(), expected };
        match values.as_slice() {
            [] => Ok(None),
            [value] => parse(value).map(Some).ok_or_else(|| bad(expected)),
            _ => Err(bad("it only once")),
        }
    }

    pub fn take_switch(&mut self, name: &'static str) -> Result<Option<bool>> {
        self.take(name, "true or false", parse_switch)
    }

    pub fn take_owner(&mut self) -> Result<Owner> {
        // chown reads the largest number as "leave unchanged".
        let id = |text: &str| text.parse().ok().filter(|&id| id != u32::MAX);
        let mode = |text: &str| u32::from_str_radix(text.trim_start_matches("0o"), 8).ok().filter(|&m| m <= 0o7777);
        Ok(Owner {
            uid: self.take("uid", "a user's number, such as 999", id)?,
            gid: self.take("gid", "a group's number, such as 999", id)?,
            mode: self.take("mode", "an octal mode, such as 0770", mode)?,
        })
    }

    /// One of the `csi.storage.k8s.io/` parameters, such as `pvc/name`.
    pub fn set_by_orchestrator(&self, name: &str) -> Option<&str> {
        self.given.get(&format!("{ORCHESTRATOR_PREFIX}{name}")).map(String::as_str)
    }

    /// The Kubernetes claim that the request is for, as `namespace/name`.
    pub fn claim(&self) -> Option<String> {
        Description::claim_of(self.set_by_orchestrator("pvc/namespace"), self.set_by_orchestrator("pvc/name"))
    }

    pub fn class(&self) -> Option<String> {
        self.given.get(CLASS_PARAMETER).cloned()
    }

    /// The parameters of these names as they were given, for a node to parse again.
    pub fn context_of(&self, names: &[&str]) -> Context {
        let find = |name: &&str| self.given.iter().find(|(key, _)| spells(key, self.optional_prefix, name));
        names.iter().filter_map(|name| Some(((*name).to_owned(), find(name)?.1.clone()))).collect()
    }

    pub fn finish(self) -> Result<()> {
        match self.given.into_keys().find(|name| after(ORCHESTRATOR_PREFIX, name).is_none()) {
            Some(name) if means_filesystem(&name) => Err(Error::Unsupported(format!(
                "the parameter {:.64} is unknown; name the filesystem with {ORCHESTRATOR_PREFIX}fstype in a \
                 StorageClass, or with fs_type in Nomad's mount_options",
                format!("{name:?}")
            ))),
            Some(name) => Err(Error::UnknownParameter { name, known: self.known.join(", ") }),
            None => Ok(()),
        }
    }
}

/// CSI carries the filesystem apart from the parameters, so no list of those shows how to name it.
fn means_filesystem(key: &str) -> bool {
    let name = key.rsplit('/').next().unwrap_or(key).to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
    ["fs", "fstype", "filesystem", "filesystemtype"].contains(&name.as_str())
}

fn after<'a>(prefix: &str, key: &'a str) -> Option<&'a str> {
    let (start, rest) = key.trim().split_at_checked(prefix.len())?;
    start.eq_ignore_ascii_case(prefix).then_some(rest)
}

fn spells(key: &str, optional_prefix: &str, name: &str) -> bool {
    after(optional_prefix, key).unwrap_or(key.trim()).eq_ignore_ascii_case(name)
}

/// In any letter case, and with the short forms that the drivers written in Go accept.
pub fn parse_switch(text: &str) -> Option<bool> {
    match text.trim().to_lowercase().as_str() {
        "true" | "t" | "yes" | "on" | "1" => Some(true),
        "false" | "f" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}
