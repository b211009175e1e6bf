//! Stand-ins on a driver's `PATH` that make a real tool, such as `mkfs.ext4`, wait or fail.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{cmd, wait_until};

/// A script in front of a real tool. Dropping it brings the real tool back.
#[derive(Debug)]
pub struct Tool {
    script: PathBuf,
    /// The FIFO that `hold` reads.
    gate: File,
}

impl Tool {
    pub(super) fn install(folder: &Path, name: &str, body: &str) -> Result<Self> {
        let script = folder.join(name);
        let real = cmd!("sh", "-c", r#"command -v "$1" || { echo "install $1"; false; }"#, "sh", name)?;
        let gate = folder.join(format!("{name}-gate"));
        if !gate.exists() {
            cmd!("mkfifo", gate)?;
        }
        let source = folder.join(format!("{name}-source"));
        let prelude = r#"hold() { echo $$ >>"$0-held"; read -r _ <"$0-gate"; }; echo $$ >>"$0-calls""#;
        fs::write(&source, format!("#!/bin/sh\nreal='{real}'\n{prelude}\n{body}\n"))?;
        let tool = Self { script, gate: File::options().read(true).write(true).open(gate)? };
        for record in ["calls", "held"] {
            fs::write(tool.record(record), "")?;
        }
        cmd!("install", source, tool.script)?;
        Ok(tool)
    }

    fn record(&self, name: &str) -> String {
        format!("{}-{name}", self.script.display())
    }

    fn pids(&self, record: &str) -> Result<Vec<String>> {
        Ok(fs::read_to_string(self.record(record))?.lines().map(str::to_owned).collect())
    }

    /// How often the tool was started.
    pub fn calls(&self) -> Result<usize> {
        Ok(self.pids("calls")?.len())
    }

    /// How many of those runs are alive. The driver must share the test's process namespace.
    pub fn running(&self) -> Result<usize> {
        Ok(self.pids("calls")?.iter().filter(|pid| Path::new("/proc").join(pid).exists()).count())
    }

    /// Waits until a run has reached `hold`.
    pub fn wait_until_held(&self) -> Result<()> {
        wait_until(&format!("the driver runs {}", self.script.display()), || Ok(!self.pids("held")?.is_empty()))
    }

    /// Lets held runs go on, and later ones pass straight through.
    pub fn release(&self) -> Result<()> {
        Ok((&self.gate).write_all(&[b'\n'; 1024])?)
    }
}

impl Drop for Tool {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.script);
    }
}
