//! Stowage's own commands, run as an operator would against a real driver.

pub mod doctor;
mod nodes;
mod remote;
mod snapshots;
pub mod status;
pub mod transfer;
mod volumes;

use std::ffi::OsStr;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::harness::*;

/// `stowage WORDS`, aimed at the driver's socket.
pub fn stowage(driver: &Client, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = Command::new(std::env::var_os("STOWAGE").unwrap_or_else(|| STOWAGE.into()));
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default());
    command.args(words).env("STOWAGE_ENDPOINT", driver.socket()).stdin(Stdio::null());
    command
}

pub trait Outcome {
    /// What it prints, if it succeeds.
    fn text(&mut self) -> Result<String>;

    /// The same, with `--output json`.
    fn json(&mut self) -> Result<Value>;

    /// Panics unless it exits with `code` and says `fragment` on standard error.
    fn assert_exits(&mut self, code: i32, fragment: &str);
}

impl Outcome for Command {
    fn text(&mut self) -> Result<String> {
        let output = self.output()?;
        ensure!(output.status.success(), "{self:?}: {}: {}", output.status, String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    fn json(&mut self) -> Result<Value> {
        Ok(serde_json::from_str(&self.args(["--output", "json"]).text()?)?)
    }

    #[track_caller]
    fn assert_exits(&mut self, code: i32, fragment: &str) {
        let output = self.output().expect("stowage starts");
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(code) && said.contains(fragment), "{self:?}: {}: {said}", output.status);
    }
}
