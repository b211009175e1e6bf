//! The command lines of the drivers that stowage can stand in for, rewritten as its own.

mod hcloud;
mod linstor;
mod wait;
mod words;

use std::ffi::OsString;

pub use wait::{WaitUntil, wait_until};

use crate::settings::Result;

pub fn rewrite(arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    Ok(linstor::rewrite(&arguments)?.or_else(|| hcloud::rewrite(&arguments)).unwrap_or(arguments))
}
