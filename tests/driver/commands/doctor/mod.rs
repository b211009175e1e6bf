//! `stowage doctor`: a healthy node passes, and each real fault is found and comes with its fix.

mod backends;
mod drivers;
mod machine;
mod pods;
mod pool;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde::Deserialize;

use crate::harness::*;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Finding {
    id: String,
    status: String,
    driver: Option<String>,
    node: Option<String>,
    subject: Option<String>,
    message: String,
    fix: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct Report {
    items: Vec<Finding>,
}

/// Doctor with no endpoint. It looks at the default socket and at the pods' logs, so the sandbox covers both, and the
/// only processes in sight are the test's.
fn doctor(sandbox: &Sandbox) -> Result<Command> {
    doctor_through(sandbox, &["env"])
}

fn doctor_through(sandbox: &Sandbox, wrapper: &[impl AsRef<OsStr>]) -> Result<Command> {
    for (name, path) in [("run", "/run"), ("log", "/var/log")] {
        if !sandbox.path(name).exists() {
            cmd!("mount", "--bind", sandbox.folder(name)?, path)?;
        }
    }
    let mut command = Command::new(&wrapper[0]);
    command.args(&wrapper[1..]).args([STOWAGE, "doctor"]).stdin(Stdio::null());
    command.env_clear().env("PATH", "/usr/bin:/bin").env("STOWAGE_POOL", sandbox.path("node-a/pool"));
    Ok(command)
}

pub fn checkup(sandbox: &Sandbox, driver: &Client) -> Result<Report> {
    Report::of(doctor(sandbox)?.env_remove("STOWAGE_POOL").arg("--endpoint").arg(driver.socket()))
}

impl Report {
    /// Also checks what holds for every report.
    fn of(command: &mut Command) -> Result<Self> {
        let output = command.args(["--output", "json"]).output()?;
        let report: Self = serde_json::from_slice(&output.stdout).with_context(|| format!("{output:?}"))?;
        for finding in &report.items {
            let is_wrong = matches!(finding.status.as_str(), "warning" | "failure");
            assert_eq!(finding.fix.as_ref().is_some_and(|fix| !fix.is_empty()), is_wrong, "{finding:?}");
        }
        assert_eq!(output.status.code(), Some((!report.failures().is_empty()).into()), "{report:#?}");
        Ok(report)
    }

    fn failures(&self) -> Vec<&str> {
        self.items.iter().filter(|one| one.status == "failure").map(|one| one.id.as_str()).collect()
    }

    pub fn statuses(&self, id: &str) -> Vec<&str> {
        self.items.iter().filter(|one| one.id == id).map(|one| one.status.as_str()).collect()
    }

    /// The finding of this check that has the status, and all the fragments in its message or its fix.
    #[track_caller]
    pub fn expect(&self, id: &str, status: &str, fragments: &[&str]) -> &Finding {
        let says = |one: &Finding, fragment: &str| {
            one.message.contains(fragment) || one.fix.as_ref().is_some_and(|fix| fix.contains(fragment))
        };
        let matches = |one: &&Finding| one.id == id && one.status == status && fragments.iter().all(|it| says(one, it));
        let found = self.items.iter().find(matches);
        found.unwrap_or_else(|| panic!("{id} has no {status} with {fragments:?}: {self:#?}"))
    }

    /// The tests' machine has all but, as a rule, the NFS server.
    #[track_caller]
    fn expect_tools(&self) {
        if self.statuses("process.tools") != ["ok"] {
            assert_eq!(self.statuses("process.tools"), ["warning"], "{self:#?}");
            self.expect("process.tools", "warning", &["ReadWriteMany", "nfs-ganesha"]);
        }
    }

    #[track_caller]
    fn expect_ok(&self, ids: &[&str]) {
        ids.iter().for_each(|id| assert_eq!(self.statuses(id), ["ok"], "{id}: {self:#?}"));
    }
}

/// A folder that is a shared mount, as an orchestrator's must be.
fn shared_folder(sandbox: &Sandbox, name: &str) -> Result<PathBuf> {
    let folder = sandbox.folder(name)?;
    cmd!("mount", "--bind", "--make-shared", folder, folder)?;
    Ok(folder)
}

/// A process that passes for the kubelet.
fn start_kubelet(sandbox: &Sandbox, flags: &[&OsStr]) -> Result<Process> {
    let program = sandbox.folder("bin")?.join("kubelet");
    if !program.exists() {
        std::os::unix::fs::symlink("/bin/sh", &program)?;
    }
    Process::spawn(Command::new(program).args(["-c", "sleep infinity; exit"]).args(flags))
}
