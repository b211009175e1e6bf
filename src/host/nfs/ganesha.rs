//! One NFS-Ganesha, which serves one volume and ends with this process.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, Signal};
use serde::{Deserialize, Serialize};

use super::{ADDRESS, jail};
use crate::host::mount::{self, Detached};
use crate::host::{self, Context, Error, Network, Result, Tool, files};

const GANESHA: Tool = Tool { name: "ganesha.nfsd", package: "nfs-ganesha" };

const CONFIG: &str = "/ganesha.conf";
/// Ganesha keeps a folder here for each client that may reclaim locks after a restart, and moves them to `EARLIER` for
/// the grace period.
const PRESENT: &str = "v4recov";
const EARLIER: &str = "v4old";
const START_TIME: Duration = Duration::from_secs(60);

/// Which users the server takes for `nobody`.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(clippy::enum_variant_names, reason = "these are the words of Ganesha's configuration")]
pub enum Squash {
    #[default]
    NoRootSquash,
    RootSquash,
    RootIdSquash,
    AllSquash,
}

impl Squash {
    pub const SYNTAX: &str = "no_root_squash, root_squash, root_id_squash or all_squash";

    /// Takes Ganesha's own spellings, in lower case.
    pub fn parse(text: &str) -> Option<Self> {
        match &*text.replace('_', "") {
            "norootsquash" | "noidsquash" | "none" => Some(Self::NoRootSquash),
            "rootsquash" | "root" => Some(Self::RootSquash),
            "rootidsquash" | "rootid" => Some(Self::RootIdSquash),
            "allsquash" | "allanonymous" | "all" => Some(Self::AllSquash),
            _ => None,
        }
    }
}

pub struct Ganesha {
    network: Network,
    root: File,
    process: OwnedFd,
    /// Started the process, and waits for it. Its end would end the process.
    keeper: JoinHandle<Error>,
}

impl Ganesha {
    pub fn check_installed() -> Result<()> {
        GANESHA.check_installed()
    }

    /// Returns once it listens. Clients take servers of one `name` for the same. `clients` is what
    /// [`Self::clients`] gave for the last of them.
    pub fn start(volume: Detached, name: &str, squash: Squash, clients: BTreeSet<String>) -> Result<Self> {
        let (config, (started, start)) = (config(name, squash), mpsc::channel());
        let keep = move || {
            let (network, mut child) = spawn(volume, &config, &clients)?;
            let process = rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty());
            let process = process.doing(|| "watch the NFS server".into())?;
            let _ = started.send((network, files::open_folder(Path::new("/"))?, process));
            let output = relay_log(&mut child);
            let status = child.wait().doing(|| "wait for the NFS server".into())?;
            // The end of this thread would unmount it too, but only after the thread has been joined.
            let _ = mount::detach(Path::new(jail::VOLUME));
            Err::<std::convert::Infallible, _>(Error::Tool { tool: GANESHA.name, status, output })
        };
        let keeper = std::thread::Builder::new().spawn(|| keep().map_or_else(|error| error, |never| match never {}));
        let keeper = keeper.doing(|| "start a thread".into())?;
        let Ok((network, root, process)) = start.recv() else { return Err(join(keeper)) };
        let server = Self { network, root, process, keeper };
        host::wait_until(START_TIME, || Ok(server.has_ended() || server.connect().is_ok()))?;
        if server.connect().is_ok() { Ok(server) } else { Err(server.stop()) }
    }

    pub fn connect(&self) -> Result<TcpStream> {
        self.network.enter(|| TcpStream::connect(ADDRESS).doing(|| "connect to the NFS server".into()))
    }

    pub fn has_ended(&self) -> bool {
        self.keeper.is_finished()
    }

    /// Those that may reclaim their locks, should it end now. Each holds the name that its client mounted under.
    pub fn clients(&self) -> Result<BTreeSet<String>> {
        let names = |folder| files::names_in(&files::path_through(&self.root).join(folder));
        Ok(names(PRESENT)?.into_iter().chain(names(EARLIER)?).collect())
    }

    /// Gives how it ended. A kill loses nothing, since all that it has confirmed is with the kernel.
    pub fn stop(self) -> Error {
        let _ = rustix::process::pidfd_send_signal(&self.process, Signal::KILL);
        join(self.keeper)
    }
}

fn join(keeper: JoinHandle<Error>) -> Error {
    keeper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Changes the calling thread for good.
fn spawn(volume: Detached, config: &str, clients: &BTreeSet<String>) -> Result<(Network, Child)> {
    let network = Network::unshare()?;
    jail::enter(volume)?;
    let prepare = || {
        [PRESENT, EARLIER].iter().try_for_each(fs::create_dir)?;
        let mut names = clients.iter().filter(|name| !name.contains('/') && !name.starts_with('.'));
        names.try_for_each(|name| fs::create_dir(Path::new(PRESENT).join(name)))?;
        fs::write(CONFIG, config)
    };
    prepare().doing(|| "configure the NFS server".into())?;
    // Clients send their unconfirmed writes again when this changes. By default it is the time in seconds, which two
    // starts can share.
    let epoch = (u32::from_ne_bytes(host::random_bytes()?) >> 1).to_string();
    let options = ["-F", "-E", &epoch, "-L", "STDERR", "-N", "NIV_CRIT", "-p", "/ganesha.pid", "-f"];
    let mut command = GANESHA.dying_with_caller(&options, CONFIG.as_ref());
    // By default the C library gives each thread an arena, and libblkid would believe the host's cache of devices.
    command.env("MALLOC_ARENA_MAX", "2").env("BLKID_FILE", "/blkid.tab").stdin(Stdio::null()).stdout(Stdio::null());
    Ok((network, GANESHA.spawn(&mut command)?))
}

/// Returns at the end of the log, with its last line.
fn relay_log(child: &mut Child) -> String {
    let lines =
        child.stderr.take().into_iter().flat_map(|log| BufReader::new(log).split(b'\n').map_while(|it| it.ok()));
    let lines = lines.map(|line| String::from_utf8_lossy(&line).into_owned());
    lines.inspect(|line| tracing::debug!(line, "the NFS server says")).last().unwrap_or_default()
}

/// The lease is how long a client's driver may be away before the client loses its locks. The grace period ends early
/// once all clients have reclaimed theirs.
fn config(name: &str, squash: Squash) -> String {
    let (volume, squash) = (jail::VOLUME, serde_json::json!(squash));
    format!(
        r#"
        NFS_CORE_PARAM {{
            Protocols = 4; Enable_UDP = false; Enable_NLM = false; Enable_RQUOTA = false; Clustered = false;
            Enable_NFS_Stats = false; RPC_Ioq_ThrdMax = 32;
        }}
        NFS_KRB5 {{ Active_krb5 = false; }}
        NFSV4 {{
            Minor_Versions = 2; Lease_Lifetime = 90; Grace_Period = 90; Server_Scope = "{name}"; Server_Owner = "{name}";
            RecoveryRoot = "/"; RecoveryDir = "{PRESENT}"; RecoveryOldDir = "{EARLIER}";
            Only_Numeric_Owners = true; UseGetpwnam = true;
        }}
        MDCACHE {{ Entries_HWMark = 20000; Chunks_HWMark = 200; }}
        EXPORT {{
            Export_Id = 1; Filesystem_Id = 1.1; Path = "{volume}"; Pseudo = "/"; Protocols = 4; Transports = TCP;
            Access_Type = RW; SecType = sys; Squash = {squash}; FSAL {{ Name = VFS; }}
        }}
        "#
    )
}
