//! Runs the checks in a second process.
//!
//! A thread that waits for a frozen filesystem or a dead disk cannot be killed, and its process cannot end before it.
//! So the process that the operator waits for touches no storage, and does not wait for the one that does.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use crate::cli::output;
use crate::doctor::Finding;
use crate::settings::Result;

type Outcome = std::result::Result<Vec<Finding>, String>;

/// Starts this command again, as the examiner.
pub fn spawn() -> Result<Vec<Finding>> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("stowage").args(std::env::args_os().skip(1)).arg("--examiner");
    // Whoever reads this command's output waits for every process that has it open.
    let started = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
    let examiner =
        started.map_err(|cause| format!("cannot start the checks: {cause}; make sure that /proc is mounted"))?;
    let line = examiner.stdout.and_then(|pipe| BufReader::new(pipe).lines().next()?.ok());
    let line = line.ok_or("the checks ended without a report; run this with --examiner to see why")?;
    Ok(serde_json::from_str::<Outcome>(&line)??)
}

pub fn report(outcome: Result<Vec<Finding>>) -> Result<()> {
    output::print(&serde_json::to_string::<Outcome>(&outcome.map_err(|error| error.to_string()))?)
}
