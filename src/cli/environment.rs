//! The variables that belong to other programs' interfaces, and so have no flag.

use super::Result;

/// An empty variable, as a template leaves it, counts as none.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

pub fn parsed<T>(name: &str, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
    variable(name)
        .map(|text| parse(&text).ok_or_else(|| format!("{name} has a bad value; give {expected}").into()))
        .transpose()
}

pub fn switch(name: &str) -> Result<Option<bool>> {
    parsed(name, "true or false", crate::volume::parse_switch)
}
