//! Calls a script in `tests/lab/`, and waits for what a cluster does in its own time.

use std::io::{Seek, Write};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

pub const IMAGE: &str = concat!("stowage:", env!("CARGO_PKG_VERSION"));

/// How long anything may take before it counts as never. A kubelet's retries back off to two minutes.
const PATIENCE: Duration = Duration::from_secs(180);

/// A lab, by the name of its script.
pub struct Lab(pub &'static str);

impl Lab {
    /// Returns the trimmed output. A failure carries all that was printed. Paths are relative to the repository.
    pub fn call(&self, arguments: &[&str]) -> Result<String> {
        self.feed(arguments, "")
    }

    pub fn feed(&self, arguments: &[&str], input: &str) -> Result<String> {
        let mut stdin = tempfile::tempfile()?;
        stdin.write_all(input.as_bytes())?;
        stdin.rewind()?;
        let script = format!("tests/lab/{}", self.0);
        let output = Command::new(&script).args(arguments).stdin(stdin).output().context(script)?;
        let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        ensure!(output.status.success(), "`{}` ended with {}\n{stdout}{stderr}", arguments.join(" "), output.status);
        Ok(stdout.trim().to_owned())
    }

    pub fn shell(&self, host: &str, script: &str) -> Result<String> {
        self.call(&["on", host, "sh", "-ec", script])
    }

    /// The lines of the host's mount table.
    pub fn mounts(&self, host: &str) -> Result<Vec<String>> {
        Ok(self.shell(host, "cat /proc/1/mountinfo")?.lines().map(str::to_owned).collect())
    }
}

/// Repeats `attempt` until it succeeds, or else returns its last error.
pub fn eventually<T>(attempt: impl FnMut() -> Result<T>) -> Result<T> {
    repeat_for(PATIENCE, attempt)
}

/// As [`eventually`], for what an emulated node does.
pub fn patiently<T>(attempt: impl FnMut() -> Result<T>) -> Result<T> {
    repeat_for(3 * PATIENCE, attempt)
}

fn repeat_for<T>(patience: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < patience => std::thread::sleep(Duration::from_secs(1)),
            outcome => return outcome.with_context(|| format!("still so after {patience:?}")),
        }
    }
}

/// Waits until what `read` returns has `wanted` in it.
pub fn await_text(wanted: &str, mut read: impl FnMut() -> Result<String>) -> Result<()> {
    eventually(|| {
        let text = read()?;
        ensure!(text.contains(wanted), "{wanted:?} is not in:\n{text}");
        Ok(())
    })
}

/// Differs from run to run, so that nothing left by an earlier one can pass for it.
pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{:08x}", fastrand::u32(..))
}
