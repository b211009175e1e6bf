//! Runs the filesystem tools.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

use super::{Context, Error, Result};

#[derive(Clone, Copy)]
pub(super) struct Tool {
    pub name: &'static str,
    pub package: &'static str,
}

impl Tool {
    pub fn check_installed(self) -> Result<()> {
        let is_program = |path: PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0);
        let is_found = std::env::split_paths(&search_path()).any(|folder| is_program(folder.join(self.name)));
        if is_found { Ok(()) } else { Err(self.missing()) }
    }

    fn missing(self) -> Error {
        Error::MissingTool { tool: self.name, package: self.package }
    }

    pub fn run(self, options: &[&str], subject: impl AsRef<OsStr>) -> Result<()> {
        self.run_with(b"", &[0], options, subject)
    }

    /// Like [`Self::run`], with these variables in the tool's environment.
    pub fn run_in(self, environment: &[(&str, &str)], options: &[&str], subject: impl AsRef<OsStr>) -> Result<()> {
        self.execute(environment, b"", &[0], options, subject.as_ref()).map(drop)
    }

    /// All that the tool prints, on either stream.
    pub fn ask(self, options: &[&str], subject: impl AsRef<OsStr>) -> Result<String> {
        let output = self.execute(&[], b"", &[0], options, subject.as_ref())?;
        Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].join(&b'\n')).into_owned())
    }

    pub fn output(self, options: &[&str], subject: impl AsRef<OsStr>) -> Result<Vec<u8>> {
        Ok(self.execute(&[], b"", &[0], options, subject.as_ref())?.stdout)
    }

    /// For a tool that must not be cut short. It outlives stowage, and holds `lock`, as its input, until it ends.
    pub fn run_to_end(self, lock: &File, options: &[&str], subject: impl AsRef<OsStr>) -> Result<()> {
        let lock = lock.try_clone().doing(|| format!("run {}", self.name))?;
        self.complete(self.command(options, subject.as_ref()).stdin(lock), b"", &[0]).map(drop)
    }

    pub fn run_with(
        self,
        input: &[u8],
        exit_codes: &[i32],
        options: &[&str],
        subject: impl AsRef<OsStr>,
    ) -> Result<()> {
        self.execute(&[], input, exit_codes, options, subject.as_ref()).map(drop)
    }

    fn execute(
        self,
        environment: &[(&str, &str)],
        input: &[u8],
        exit_codes: &[i32],
        options: &[&str],
        subject: &OsStr,
    ) -> Result<Output> {
        self.complete(self.dying_with_caller(options, subject).envs(environment.iter().copied()), input, exit_codes)
    }

    /// The tool dies with the thread that starts it, so a retry after a kill never runs alongside the earlier attempt.
    pub fn dying_with_caller(self, options: &[&str], subject: &OsStr) -> Command {
        let mut command = self.command(options, subject);
        let parent = getpid();
        let die_with_parent = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
        };
        // SAFETY: between fork and exec the closure makes two raw syscalls and allocates nothing.
        unsafe { command.pre_exec(die_with_parent) };
        command
    }

    pub fn spawn(self, command: &mut Command) -> Result<Child> {
        match command.spawn() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(self.missing()),
            other => other.doing(|| format!("run {}", self.name)),
        }
    }

    fn command(self, options: &[&str], subject: &OsStr) -> Command {
        let mut command = Command::new(self.name);
        command.args(options).arg(subject).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // Our environment may hold tokens. In a container, device-mapper would wait forever for the host's udev.
        command.env_clear().env("PATH", search_path()).env("LC_ALL", "C").env("DM_DISABLE_UDEV", "1");
        // A separate process group shields the tool from Ctrl-C, so calls in flight can finish.
        command.process_group(0);
        command
    }

    fn complete(self, command: &mut Command, input: &[u8], exit_codes: &[i32]) -> Result<Output> {
        let mut child = self.spawn(command)?;
        // A tool that ends without reading has its own error to report.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input));
        let output = child.wait_with_output().doing(|| format!("run {}", self.name))?;
        if output.status.code().is_some_and(|code| exit_codes.contains(&code)) {
            return Ok(output);
        }
        Err(Error::Tool { tool: self.name, status: output.status, output: output_tail(&output.stdout, &output.stderr) })
    }
}

fn search_path() -> OsString {
    let mut path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin");
    path
}

/// The end of the output, on one line and short enough for a gRPC status.
fn output_tail(stdout: &[u8], stderr: &[u8]) -> String {
    let text = String::from_utf8_lossy(&[stdout, b" ", stderr].concat()).into_owned();
    let words: Vec<_> = text.split_whitespace().collect();
    words[words.len().saturating_sub(80)..].join(" ")
}
