//! One `stowage serve` process: how it is started, stopped and watched.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::ops::Deref;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::{env, iter};

use anyhow::{Context, Result, bail, ensure};
use rustix::net::sockopt::socket_peercred;
use rustix::process::{Pid, Signal, kill_process};

use super::{Client, Mount, Process, Tool, Variant, Volume, mounts_under, wait_until};

/// The binary that cargo built. Drivers run it, unless the variable `STOWAGE` names another.
pub const STOWAGE: &str = env!("CARGO_BIN_EXE_stowage");
pub(super) const LOG_FILE: &str = "driver.log";

/// How to start a driver. Made by `Sandbox::driver` and `Sandbox::node`.
#[derive(Clone, Debug)]
pub struct DriverBuilder {
    node_id: String,
    home: PathBuf,
    pool: PathBuf,
    socket: PathBuf,
    kubelet: PathBuf,
    /// None leaves `--endpoint` out.
    endpoint: Option<OsString>,
    flags: Vec<OsString>,
    environment: Vec<(OsString, OsString)>,
    wrapper: Vec<OsString>,
}

impl DriverBuilder {
    pub(super) fn new(node_id: &str, home: PathBuf) -> Self {
        let builder = Self {
            node_id: node_id.to_owned(),
            pool: home.join("pool"),
            socket: PathBuf::new(),
            kubelet: home.join("kubelet"),
            endpoint: None,
            flags: Vec::new(),
            environment: Vec::new(),
            wrapper: Vec::new(),
            home: home.clone(),
        };
        builder.socket(home.join("run/csi.sock"))
    }

    /// Changes `--node-id` and keeps every path.
    pub fn node_id(self, node_id: &str) -> Self {
        Self { node_id: node_id.to_owned(), ..self }
    }

    pub fn pool(self, pool: impl Into<PathBuf>) -> Self {
        Self { pool: pool.into(), ..self }
    }

    /// The folder under which staging and target paths are chosen.
    pub fn kubelet(self, kubelet: impl Into<PathBuf>) -> Self {
        Self { kubelet: kubelet.into(), ..self }
    }

    /// Where the driver listens and the client connects.
    pub fn socket(self, socket: impl Into<PathBuf>) -> Self {
        let socket = socket.into();
        Self { endpoint: Some(format!("unix://{}", socket.display()).into()), socket, ..self }
    }

    /// Spells `--endpoint` differently, or leaves it out. The client still connects to [`Self::socket`].
    /// The driver's working directory is the node's folder.
    pub fn endpoint(self, endpoint: Option<&str>) -> Self {
        Self { endpoint: endpoint.map(Into::into), ..self }
    }

    pub fn flags(mut self, flags: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.flags.extend(flags.into_iter().map(|flag| flag.as_ref().to_owned()));
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((name.into(), value.as_ref().to_owned()));
        self
    }

    /// Starts the driver through a command, such as `["unshare", "--mount"]`. The first wrapper is the outermost.
    pub fn wrapper(mut self, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.wrapper.extend(words.into_iter().map(|word| word.as_ref().to_owned()));
        self
    }

    /// Starts the driver and waits until it listens.
    pub fn start(self) -> Result<Driver> {
        let (process, pid) = self.listen()?;
        let client = Client::new(&self.socket, &self.kubelet);
        Ok(Driver { settings: self, process, pid, client })
    }

    /// Runs a driver that should refuse to start, and returns how it ended and what it printed.
    pub fn run_to_exit(self) -> Result<(ExitStatus, String)> {
        let status = self.spawn()?.wait()?;
        Ok((status, fs::read_to_string(self.home.join(LOG_FILE))?))
    }

    fn tools(&self) -> PathBuf {
        self.home.join("tools")
    }

    fn spawn(&self) -> Result<Process> {
        for folder in [&self.tools(), &self.kubelet, self.socket.parent().context("the socket needs a folder")?] {
            fs::create_dir_all(folder)?;
        }
        let log = File::options().create(true).append(true).open(self.home.join(LOG_FILE))?;
        let inherited_path = env::var_os("PATH").unwrap_or_default();
        let path = env::join_paths(iter::once(self.tools()).chain(env::split_paths(&inherited_path)))?;

        let program = std::path::absolute(env::var_os("STOWAGE").unwrap_or_else(|| STOWAGE.into()))?;
        let mut words = self.wrapper.iter().map(OsString::as_os_str).chain([program.as_os_str()]);
        let mut command = Command::new(words.next().context("no program")?);
        command.args(words).args(["serve", "--node-id", &self.node_id, "--pool"]).arg(&self.pool);
        if let Some(endpoint) = &self.endpoint {
            command.arg("--endpoint").arg(endpoint);
        }
        // A clean environment keeps the developer's own settings and credentials away from the driver.
        command.args(&self.flags).env_clear().env("PATH", path).envs(self.environment.iter().cloned());
        Process::spawn(command.current_dir(&self.home).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log))
    }

    /// Also returns the pid of the driver itself, which a wrapper may have forked.
    fn listen(&self) -> Result<(Process, Pid)> {
        let mut process = self.spawn()?;
        let mut connection = None;
        wait_until("the driver listens", || {
            if let Some(status) = process.exit_status()? {
                bail!("the driver ended with {status} before it listened");
            }
            connection = UnixStream::connect(&self.socket).ok();
            Ok(connection.is_some())
        })?;
        let pid = socket_peercred(connection.context("no connection")?)?.pid;
        Ok((process, pid))
    }
}

/// A running driver, killed when dropped. It has all the calls of its [`Client`].
#[derive(Debug)]
pub struct Driver {
    settings: DriverBuilder,
    process: Process,
    pid: Pid,
    client: Client,
}

impl Driver {
    pub fn node_id(&self) -> &str {
        &self.settings.node_id
    }

    pub fn pool(&self) -> &Path {
        &self.settings.pool
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// A client for another thread. It keeps working across restarts.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// The settings of this driver, to start a changed one in its place.
    pub fn settings(&self) -> DriverBuilder {
        self.settings.clone()
    }

    /// All that the driver has printed, across restarts.
    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(self.settings.home.join(LOG_FILE))?)
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(self.pid, signal)?)
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        self.process.wait()
    }

    /// Sends SIGKILL, unless the driver has ended, and waits.
    pub fn kill(&mut self) -> Result<()> {
        if self.process.exit_status()?.is_none() {
            self.signal(Signal::KILL)?;
        }
        self.wait().map(drop)
    }

    /// Kills the driver and the processes that it started, as the end of its container does. No guardian is left to
    /// thaw a volume.
    pub fn kill_with_guardian(&mut self) -> Result<()> {
        // A driver that still ran could start another.
        self.pause()?;
        let parent = self.pid.as_raw_nonzero().to_string();
        for entry in fs::read_dir("/proc")? {
            let folder = entry?.path();
            let pid = folder.file_name().and_then(|name| Pid::from_raw(name.to_str()?.parse().ok()?));
            if let Some(pid) = pid.filter(|_| stat_field(&folder, 1).as_ref() == Some(&parent)) {
                kill_process(pid, Signal::KILL)?;
            }
        }
        self.kill()
    }

    /// A process that the driver has started, and that has a file of this name open.
    pub fn child_reading(&self, name: &str) -> Option<Pid> {
        let parent = self.pid.as_raw_nonzero().to_string();
        let reads = |process: &Path| {
            let files = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
            files.filter_map(|file| fs::read_link(file.path()).ok()).any(|path| path.ends_with(name))
        };
        let mut processes = fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path());
        let found = processes.find(|process| stat_field(process, 1).as_ref() == Some(&parent) && reads(process))?;
        Pid::from_raw(found.file_name()?.to_str()?.parse().ok()?)
    }

    /// Sends SIGSTOP, and waits until no thread is in a system call any more. SIGCONT undoes it.
    pub fn pause(&self) -> Result<()> {
        self.signal(Signal::STOP)?;
        wait_until("the driver has stopped", || {
            let threads = fs::read_dir(format!("/proc/{}/task", self.pid.as_raw_nonzero()))?;
            let mut states = threads.filter_map(|thread| stat_field(&thread.ok()?.path(), 0));
            Ok(states.all(|state| state.eq_ignore_ascii_case("t")))
        })
    }

    /// Sends SIGTERM and waits.
    pub fn terminate(&mut self) -> Result<ExitStatus> {
        self.signal(Signal::TERM)?;
        self.wait()
    }

    /// Kills the driver if it runs, and starts it again with the same settings.
    pub fn restart(&mut self) -> Result<()> {
        self.kill()?;
        (self.process, self.pid) = self.settings.listen()?;
        self.client.reconnect();
        Ok(())
    }

    /// Puts a shell script in front of the tool `name`. In it, `$real` is the tool and `hold` waits for
    /// [`Tool::release`].
    pub fn script_tool(&self, name: &str, script: &str) -> Result<Tool> {
        Tool::install(&self.settings.tools(), name, script)
    }

    /// Makes the tool wait for [`Tool::release`] before it runs.
    pub fn hold_tool(&self, name: &str) -> Result<Tool> {
        self.script_tool(name, r#"hold; exec "$real" "$@""#)
    }

    /// Makes the tool print `injected failure` and exit with status 1.
    pub fn fail_tool(&self, name: &str) -> Result<Tool> {
        self.script_tool(name, "echo injected failure >&2; exit 1")
    }

    /// The volume's folder in the pool.
    pub fn volume_folder(&self, volume: &Volume) -> PathBuf {
        Variant::of(volume.kind).pool(self.pool()).join("volumes").join(volume.key())
    }

    /// The file or folder in which the volume's store keeps its data.
    pub fn content(&self, volume: &Volume) -> PathBuf {
        self.volume_folder(volume).join(volume.kind.content_name())
    }

    /// The file behind an image volume.
    pub fn image(&self, volume: &Volume) -> PathBuf {
        self.volume_folder(volume).join("image")
    }

    /// The names in a folder of the pool, such as `volumes` or `tmp`. A missing folder has none.
    pub fn pool_entries(&self, folder: &str) -> Result<Vec<String>> {
        let folder = self.pool().join(folder);
        if !folder.exists() {
            return Ok(Vec::new());
        }
        let mut names = fs::read_dir(folder)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect::<Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    }

    /// The staged and published mounts of this node, as the test sees them.
    pub fn mounts(&self) -> Result<Vec<Mount>> {
        let kubelet = self.kubelet().canonicalize()?;
        Ok(mounts_under(&kubelet)?.into_iter().filter(|mount| mount.target != kubelet).collect())
    }

    /// Fails if this node has a mount, or the sandbox a volume's loop device.
    pub fn expect_nothing_attached(&self, sandbox: &super::Sandbox) -> Result<()> {
        let mounts = self.mounts()?;
        ensure!(mounts.is_empty(), "mounts are left: {mounts:#?}");
        sandbox.expect_loop_devices(0)
    }
}

/// A field of proc_pid_stat(5), counted from the state. A process that has ended has none.
fn stat_field(process: &Path, index: usize) -> Option<String> {
    let stat = fs::read_to_string(process.join("stat")).ok()?;
    Some(stat.rsplit_once(')')?.1.split_whitespace().nth(index)?.to_owned())
}

impl Deref for Driver {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if matches!(self.process.exit_status(), Ok(None)) {
            let _ = self.signal(Signal::KILL);
        }
    }
}
