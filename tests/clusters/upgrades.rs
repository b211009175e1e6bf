//! What the upgrades on both orchestrators share: the last release, and a workload that never stops writing.

use anyhow::{Result, ensure};

use crate::lab::{Lab, eventually};

/// Made by `scripts/install-last-release`.
pub const LAST_RELEASE: &str = "target/tools/last-release";
pub const LAST_TAG: &str = "last-release";

/// Loads the last release's image, and removes the pools so that it makes its own. No plugin may be running.
pub fn prepare(lab: &Lab, hosts: &[&str], pools: [&str; 2]) -> Result<()> {
    lab.call(&["load", &format!("{LAST_RELEASE}/image.tar")])?;
    let remove = format!("rm -rf --one-file-system {}", pools.join(" "));
    hosts.iter().try_for_each(|host| lab.shell(host, &remove).map(drop))
}

/// A file of numbered lines in `/data`. Each `shell` runs a script in the workload.
#[derive(Default)]
pub struct Journal {
    lines_seen: u64,
}

impl Journal {
    /// Checks that no line was lost, and starts a writer that ends for good at the first write that fails.
    pub fn resume(&mut self, shell: impl Fn(&str) -> Result<String>) -> Result<()> {
        shell("touch /data/journal")?;
        let lines = self.count(&shell)?;
        let writer = format!("n={lines}; while n=$((n + 1)); do echo $n >>journal; sync journal; sleep 0.5; done");
        shell(&format!("cd /data; setsid sh -ec '{writer}' </dev/null >/dev/null 2>&1 &"))?;
        self.expect_growth(shell)
    }

    pub fn expect_growth(&mut self, shell: impl Fn(&str) -> Result<String>) -> Result<()> {
        let before = self.count(&shell)?;
        eventually(|| {
            ensure!(self.count(&shell)? > before, "the writer has stopped at line {before}");
            Ok(())
        })
    }

    fn count(&mut self, shell: impl Fn(&str) -> Result<String>) -> Result<u64> {
        let journal = shell("cat /data/journal")?;
        let lines = journal.lines().count() as u64;
        ensure!(journal.lines().zip(1..).all(|(line, number)| line.parse() == Ok(number)), "damaged: {journal:?}");
        ensure!(lines >= self.lines_seen, "{lines} of {} lines are left", self.lines_seen);
        self.lines_seen = lines;
        Ok(lines)
    }
}
