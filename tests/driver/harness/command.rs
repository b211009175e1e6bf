//! Running other programs, and waiting for what they do.

use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

/// How long anything may take before it counts as hung. Generous, because test machines are busy, and the guest is emulated.
pub const PATIENCE: Duration =
    Duration::from_secs(if matches!(env!("CARGO_CRATE_NAME").as_bytes(), b"guest") { 180 } else { 60 });

/// Runs a program, whose arguments may mix text and paths, and returns its trimmed output.
macro_rules! cmd {
    ($program:expr $(, $argument:expr)* $(,)?) => {
        $crate::harness::run(::std::process::Command::new($program)$(.arg(&$argument))*)
    };
}
pub(crate) use cmd;

/// Runs a command to its end and returns its trimmed output. A failure carries all that it printed.
pub fn run(command: &mut Command) -> Result<String> {
    let output = command.env("LC_ALL", "C").output().with_context(|| missing(command))?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} ended with {}\n{stdout}{stderr}", output.status);
    Ok(stdout.trim().to_owned())
}

fn missing(command: &Command) -> String {
    format!("cannot run {:?}; install it, as scripts/test does", command.get_program())
}

/// Polls until `condition` holds. `what` completes the sentence "gave up waiting until".
pub fn wait_until(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    loop {
        let look = Instant::now();
        if condition()? {
            return Ok(());
        }
        ensure!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        // A look that starts a program would starve what it waits for if it ran back to back.
        let longest = (look.elapsed() * 5).clamp(Duration::from_millis(50), Duration::from_secs(1));
        std::thread::sleep((start.elapsed() / 5).clamp(Duration::from_millis(1), longest));
    }
}

/// A background process that is killed when dropped.
#[derive(Debug)]
pub struct Process(Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        Ok(Self(command.spawn().with_context(|| missing(command))?))
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(self.pid(), signal)?)
    }

    pub fn exit_status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.0.try_wait()?)
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_until("the process ends", || Ok(self.exit_status()?.is_some()))?;
        Ok(self.0.wait()?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // A process that is stuck on a frozen filesystem cannot die yet. The sandbox thaws it later.
        let _ = self.0.kill();
        let start = Instant::now();
        let _ = wait_until("the process ends", || Ok(self.exit_status()?.is_some() || start.elapsed().as_secs() > 2));
    }
}
