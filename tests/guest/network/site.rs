//! Two nodes that mount one export. Each has its own network, host name, mount table and filesystem client.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use super::server::{SMB_LOGIN, START_RPC, Server};
use crate::harness::*;
use crate::hosts::{self, Host, IPV4, IPV6};

const NODES: [&str; 2] = ["node-a", "node-b"];

#[derive(Clone, Copy, PartialEq)]
pub enum Share {
    Nfs42,
    Nfs3,
    Smb,
    /// NFS 4.2 from an IPv6 address.
    Ipv6,
    /// NFS 3, with the pool in a subfolder of the mount.
    Subfolder,
    /// NFS 4.2, of which the driver sees only a bind mount of a subfolder, as in a container.
    Container,
    /// NFS 4.2 with the options that an export has by default.
    RootSquash,
    /// NFS 3.
    AllSquash,
}

impl Share {
    pub fn is_nfs3(self) -> bool {
        matches!(self, Self::Nfs3 | Self::Subfolder | Self::AllSquash)
    }
}

/// Turns `fn name(&Site) -> Result<()>` into one test for each share.
macro_rules! test_on {
    ($name:ident: $($share:ident),+) => {
        #[allow(non_snake_case)]
        mod $name {
            use $crate::network::site::{Share, Site};
            $(
                #[test]
                fn $share() -> $crate::harness::Result<()> {
                    $crate::harness::sandbox(|sandbox| super::$name(&Site::new(sandbox, Share::$share)?))
                }
            )+
        }
    };
}
pub(crate) use test_on;

pub struct Site<'a> {
    pub sandbox: &'a Sandbox,
    pub share: Share,
    hosts: Vec<Host>,
    pub server: Server,
}

impl<'a> Site<'a> {
    pub fn new(sandbox: &'a Sandbox, share: Share) -> Result<Self> {
        let server = match share {
            Share::Smb => Server::smb(sandbox),
            Share::RootSquash => Server::nfs(sandbox, "root_squash"),
            Share::AllSquash => Server::nfs(sandbox, "all_squash"),
            _ => Server::nfs(sandbox, "no_root_squash"),
        }?;
        let site = Self { sandbox, share, hosts: Host::boot_all(sandbox, &NODES)?, server };
        for (index, host) in site.hosts.iter().enumerate() {
            if share.is_nfs3() {
                host.shell(START_RPC)?;
            }
            site.mount(index)?;
        }
        Ok(site)
    }

    pub fn start(&self) -> Result<[Driver; 2]> {
        let start = |index: usize| {
            let node = self.sandbox.node(NODES[index]).pool(self.pool(index)).flags(["--backend", "shared"]);
            let node = node.wrapper(self.hosts[index].entry()).start()?;
            if self.share == Share::Smb {
                // Samba holds up the open of a file until the other node gives up its lease, however slow that one is.
                node.retry_on("does not answer");
            }
            wait_until("the node is healthy", || Ok(node.probe().is_ok()))
                .with_context(|| format!("{:?}", node.probe()))?;
            anyhow::Ok(node)
        };
        Ok([start(0)?, start(1)?])
    }

    /// Pulls the node's cable, or puts it back.
    pub fn set_link(&self, node: &Driver, is_up: bool) -> Result<()> {
        hosts::set_link(node.node_id(), is_up)
    }

    fn pool(&self, index: usize) -> PathBuf {
        self.sandbox.path(NODES[index]).join(if self.share == Share::Subfolder { "mnt/a folder" } else { "mnt" })
    }

    fn mount(&self, index: usize) -> Result<()> {
        let (kind, source, options) = match self.share {
            Share::Smb => ("cifs", format!("//{IPV4}/share"), SMB_LOGIN),
            Share::Ipv6 => ("nfs", format!("[{IPV6}]:/"), "vers=4.2"),
            share if share.is_nfs3() => ("nfs", format!("{IPV4}:{}", self.server.export.display()), "vers=3"),
            _ => ("nfs", format!("{IPV4}:/"), "vers=4.2"),
        };
        let home = self.sandbox.path(NODES[index]);
        let point = home.join(if self.share == Share::Container { "host" } else { "mnt" });
        run(self.hosts[index].command().args(["mount", "--mkdir", "-t", kind, "-o", options, &source]).arg(&point))?;
        if self.share == Share::Container {
            fs::create_dir_all(point.join("deep/pool"))?;
            cmd!("mount", "--mkdir", "--bind", point.join("deep/pool"), self.pool(index))?;
            cmd!("umount", point)?;
        }
        Ok(())
    }
}

impl Drop for Site<'_> {
    /// A client that outlived its server would wait for it for ever.
    fn drop(&mut self) {
        for node in NODES {
            let _ = hosts::set_link(node, true);
        }
        for mount in self.sandbox.mounts().unwrap_or_default().iter().rev() {
            let _ = cmd!("umount", "--lazy", "--no-canonicalize", "--internal-only", mount.target);
        }
        let _ = self.sandbox.expect_loop_devices(0);
    }
}

/// `stowage WORDS` against the node's driver. Returns whether it succeeded, and all that it printed.
pub fn stowage(node: &Driver, words: &[&str]) -> Result<(bool, String)> {
    let output = Command::new(STOWAGE).args(words).env("STOWAGE_ENDPOINT", node.socket()).output()?;
    Ok((output.status.success(), String::from_utf8([output.stdout, output.stderr].concat())?))
}
