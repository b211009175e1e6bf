//! The file server. It runs in the sandbox's own network, on a bridge that the nodes join.

use std::fs;
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use crate::harness::*;
use crate::hosts::{IPV4, make_bridge};

/// Also the time for which a silent client keeps its locks. The kernel takes none shorter.
pub const GRACE: Duration = Duration::from_secs(10);
/// Samba serves as this user, who has no extra rights.
const SMB_USER: &str =
    "user:1000:XXXXXXXXXXXXXXXXXXXXXXXXXXXXXXXX:8846F7EAEE8FB117AD06BDD830B7586C:[U          ]:LCT-60000000:\n";
pub const SMB_LOGIN: &str = "username=user,password=password";

/// Gives a mount namespace state folders of its own, and starts what NFS 3 needs for locks.
pub const START_RPC: &str = "mount -t tmpfs run /run && mount -t tmpfs state /var/lib &&
    mkdir -p /run/rpcbind /run/rpc_pipefs /var/lib/nfs/sm /var/lib/nfs/sm.bak && rpcbind && rpc.statd --no-notify";

pub struct Server {
    /// The files as the server has them.
    pub export: PathBuf,
    /// `None` for NFS, which the kernel serves.
    samba: Option<Process>,
}

impl Server {
    /// Version 4 knows the export as `/`, and version 3 by its path.
    pub fn nfs(sandbox: &Sandbox, options: &str) -> Result<Self> {
        let server = Self { export: prepare(sandbox)?, samba: None };
        cmd!("sh", "-c", START_RPC)?;
        cmd!("mount", "-t", "nfsd", "nfsd", "/proc/fs/nfsd")?;
        cmd!("mount", "-t", "rpc_pipefs", "pipes", "/var/lib/nfs/rpc_pipefs", "--mkdir")?;
        fs::write("/var/lib/nfs/etab", "")?;
        run(&mut Command::new("nfsdcld"))?;
        cmd!("exportfs", "-i", "-o", format!("rw,fsid=0,{options}"), format!("*:{}", server.export.display()))?;
        run(&mut Command::new("rpc.mountd"))?;
        server.start()?;
        // No client has a lock to reclaim yet.
        fs::write("/proc/fs/lockd/nlm_end_grace", "Y")?;
        Ok(server)
    }

    pub fn smb(sandbox: &Sandbox) -> Result<Self> {
        let (export, home) = (prepare(sandbox)?, sandbox.folder("samba")?);
        let folders =
            ["private dir", "lock directory", "state directory", "cache directory", "pid directory", "ncalrpc dir"];
        let folders = folders.map(|name| format!("{name} = {}\n", home.display())).concat();
        fs::write(home.join("users"), SMB_USER)?;
        let (users, path) = (home.join("users"), export.display());
        let global = format!("{folders}passdb backend = smbpasswd:{}\nload printers = no\n", users.display());
        fs::write(home.join("smb.conf"), format!("[global]\n{global}[share]\npath = {path}\nread only = no\n"))?;
        let mut smbd = Command::new("smbd");
        let samba = Process::spawn(smbd.arg("--foreground").arg("-l").arg(&home).arg("-s").arg(home.join("smb.conf")))?;
        wait_until("Samba listens", || Ok(TcpStream::connect((IPV4, 445)).is_ok()))?;
        Ok(Self { export, samba: Some(samba) })
    }

    pub fn start(&self) -> Result<()> {
        let seconds = GRACE.as_secs().to_string();
        cmd!("rpc.nfsd", "--grace-time", seconds, "--lease-time", seconds, "4").map(drop)
    }

    /// The server forgets all opens and locks.
    pub fn stop(&self) -> Result<()> {
        cmd!("rpc.nfsd", "0").map(drop)
    }
}

impl Drop for Server {
    /// The kernel's threads would outlive the sandbox.
    fn drop(&mut self) {
        if self.samba.is_none() {
            let _ = self.stop().and_then(|()| cmd!("exportfs", "-f"));
        }
    }
}

fn prepare(sandbox: &Sandbox) -> Result<PathBuf> {
    make_bridge()?;
    let export = sandbox.folder("export")?;
    cmd!("chmod", "777", export)?;
    Ok(export)
}
