//! Arguments that several commands take.

use std::collections::BTreeMap;

use super::bad_arguments;
use clap::Args;

use crate::settings::Result;
use crate::volume::Name;
use crate::volume::PoolName;

/// The driver keeps a name exactly as it is given, a pasted line ending included.
pub fn name(text: &str) -> crate::volume::Result<Name> {
    text.trim().parse()
}

pub fn parameter(text: &str) -> std::result::Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(name, _)| !name.trim().is_empty());
    pair.map(|(name, value)| (name.trim().into(), value.trim().into())).ok_or("write NAME=VALUE, as in uid=1000")
}

pub fn parameter_map(pairs: impl Iterator<Item = (String, String)>) -> Result<BTreeMap<String, String>> {
    let mut map = BTreeMap::new();
    for (name, value) in pairs {
        if map.insert(name.clone(), value.clone()).is_some_and(|earlier| !earlier.eq_ignore_ascii_case(&value)) {
            return bad_arguments(format!("the arguments give {name:?} two different values; keep one"));
        }
    }
    Ok(map)
}

/// Where and how a pool keeps a new volume.
#[derive(Args)]
pub struct Storage {
    /// One of the node's pools [default: that of the source, or the default one]
    #[arg(long, value_name = "NAME")]
    pool: Option<PoolName>,

    /// Encrypt it, with the key in its node's --encryption-key-file.
    #[arg(long)]
    encrypted: bool,
}

impl Storage {
    pub fn parameters(&self) -> impl Iterator<Item = (String, String)> + use<> {
        let pool = self.pool.as_ref().map(|pool| ("pool".into(), pool.to_string()));
        pool.into_iter().chain(self.encrypted.then(|| ("encrypted".into(), "true".into())))
    }
}
