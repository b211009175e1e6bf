//! Starts drivers as containers would: each in its own mount namespace, sharing one kubelet folder with the caller.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::*;

/// Drops the copies of other drivers' kubelet folders, so that no driver has another's mounts in its table.
const ISOLATE: &str = r#"for other in "$0"/../../*/kubelet; do
    if ! [ "$other" -ef "$0" ] && mountpoint -q "$other"; then
        mount --make-rprivate "$other" && umount --lazy "$other" || exit
    fi
done
exec "$@""#;

/// Whether the driver can see the calling process. In a container without the host's pids, it cannot.
#[derive(Clone, Copy, PartialEq)]
pub enum Caller {
    Visible,
    Hidden,
}

pub fn stowage(sandbox: &Sandbox, node: &str, caller: Caller) -> Result<Driver> {
    let kubelet = shared_kubelet(sandbox, node)?;
    let driver = sandbox.node(node).wrapper(container(caller)).wrapper([&kubelet]).start()?;
    let mounts = mounts_seen_by(driver.pid(), sandbox.root())?;
    ensure!(mounts.iter().all(|mount| mount.target.starts_with(&kubelet)), "{node} sees another driver's mounts");
    Ok(driver)
}

/// The upstream hostpath driver.
pub struct Hostpath {
    pub process: Process,
    pub client: Client,
}

pub fn hostpath(sandbox: &Sandbox, node: &str, program: &Path) -> Result<Hostpath> {
    let (home, kubelet) = (sandbox.path(node), shared_kubelet(sandbox, node)?);
    // With systemd-run on its PATH, which its image lacks, it would mount through the machine's systemd.
    let tools = sandbox.folder(home.join("tools"))?;
    for tool in ["mount", "umount"] {
        symlink(cmd!("sh", "-c", r#"command -v "$0""#, tool)?, tools.join(tool))?;
    }
    let (socket, log) = (home.join("csi.sock"), File::create(home.join("driver.log"))?);
    let mut command = Command::new("env");
    command.args(container(Caller::Visible)).arg(&kubelet);
    command.args(["env", "--ignore-environment", &format!("PATH={}", tools.display())]).arg(program);
    command.args(["--nodeid", node, "--endpoint", &format!("unix://{}", socket.display())]);
    command.arg("--statedir").arg(home.join("state")).stdout(log.try_clone()?).stderr(log);

    let (mut process, client) = (Process::spawn(&mut command)?, Client::new(&socket, &kubelet));
    wait_until("the hostpath driver answers", || {
        ensure!(process.exit_status()?.is_none(), "{program:?} ended; give --peer the binary hostpathplugin");
        Ok(client.probe().is_ok())
    })?;
    Ok(Hostpath { process, client })
}

/// The kubelet folder comes next, and then the driver's command.
fn container(caller: Caller) -> Vec<&'static str> {
    let own_pids: &[&str] = if caller == Caller::Hidden { &["--pid", "--fork", "--mount-proc"] } else { &[] };
    [&["unshare", "--mount", "--propagation", "unchanged"], own_pids, &["sh", "-c", ISOLATE]].concat()
}

fn shared_kubelet(sandbox: &Sandbox, node: &str) -> Result<PathBuf> {
    let kubelet = sandbox.path(node).join("kubelet");
    fs::create_dir_all(kubelet.join("pods/pod"))?;
    if mounts_at(&kubelet)?.is_empty() {
        cmd!("mount", "--bind", "--make-shared", kubelet, kubelet)?;
    }
    Ok(kubelet)
}
