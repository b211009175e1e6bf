//! The name of one of a node's pools.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Parameters, Result};

const DEFAULT: &str = "default";
const SYNTAX: &str = "a pool's name, of up to 32 letters, digits, dashes and underscores";

/// In lower case, and safe as a file's name. The default is the name of `--pool`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct PoolName(String);

impl PoolName {
    /// The one that the parameter `pool` names.
    pub fn take_from(parameters: &mut Parameters) -> Result<Option<Self>> {
        parameters.take("pool", SYNTAX, |text| text.parse().ok())
    }

    pub fn is_default(&self) -> bool {
        self.0 == DEFAULT
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Default for PoolName {
    fn default() -> Self {
        Self(DEFAULT.into())
    }
}

impl FromStr for PoolName {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let name = text.trim().to_ascii_lowercase();
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        let is_valid = is_plain && name.len() <= 32 && name.starts_with(|first: char| first.is_ascii_alphanumeric());
        is_valid.then_some(Self(name)).ok_or_else(|| format!("give {SYNTAX}"))
    }
}

impl TryFrom<String> for PoolName {
    type Error = String;

    fn try_from(text: String) -> std::result::Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for PoolName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
