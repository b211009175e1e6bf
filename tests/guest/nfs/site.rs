//! Three nodes of one backend. Those of `local` obey a controller, as on Kubernetes. The others are each their own, as on
//! Nomad.

use std::fs;
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::harness::proto::{ControllerPublishVolumeRequest, ControllerUnpublishVolumeRequest};
use crate::harness::*;
use crate::hosts::{self, Host, IPV4};

const NAMES: [&str; 3] = ["node-a", "node-b", "node-c"];
const TOKEN: &str = "Tq7sandboxOnlyTokenThatNoLogMayHold0123456789abcdefghijklmnopqrs";
const API_PORT: u16 = 3370;

#[derive(Clone, Copy, PartialEq)]
pub enum Backend {
    Local,
    Linstor,
    Hcloud,
}

pub struct Site<'a> {
    pub sandbox: &'a Sandbox,
    backend: Backend,
    pub nodes: Vec<Driver>,
    pub controller: Option<Driver>,
    pub hosts: Vec<Host>,
    _stand_in: Option<Process>,
}

pub fn for_many(name: &str, kind: Kind) -> NewVolume {
    NewVolume::new(name, kind).without_parameters().mode(Mode::MultiNodeMultiWriter)
}

impl<'a> Site<'a> {
    pub fn new(sandbox: &'a Sandbox, backend: Backend) -> Result<Self> {
        hosts::make_bridge()?;
        fs::write(sandbox.path("secret"), "the secret of these three nodes")?;
        let (hosts, _stand_in) = (Host::boot_all(sandbox, &NAMES)?, start_stand_in(sandbox, backend)?);
        let mut site = Self { sandbox, backend, nodes: Vec::new(), controller: None, hosts, _stand_in };
        site.list_peers()?;
        for index in 0..NAMES.len() {
            site.nodes.push(ready(site.settings(index)?)?);
        }
        if backend == Backend::Local {
            site.controller = Some(ready(site.with_peers(sandbox.node("controller")).flags(["--mode=controller"]))?);
            // Emulated, a first handshake can outlast its time limit.
            wait_until("all nodes answer", || Ok(site.controller().list().is_ok()))?;
        }
        Ok(site)
    }

    fn list_peers(&self) -> Result<()> {
        let addresses: Vec<_> = self.hosts.iter().map(|host| host.address.as_str()).collect();
        Ok(fs::write(self.sandbox.path("peers"), addresses.join("\n"))?)
    }

    fn with_peers(&self, driver: DriverBuilder) -> DriverBuilder {
        let driver = driver.env("STOWAGE_PEER_SECRET_FILE", self.sandbox.path("secret"));
        driver.env("STOWAGE_PEERS_FILE", self.sandbox.path("peers"))
    }

    fn settings(&self, index: usize) -> Result<DriverBuilder> {
        let (host, api) = (&self.hosts[index], format!("http://{IPV4}:{API_PORT}"));
        let driver = self.sandbox.node(host.name).wrapper(host.entry()).flags(["--peer-listen=:9810"]);
        Ok(match self.backend {
            Backend::Local => {
                driver.flags(["--mode=node"]).env("STOWAGE_PEER_SECRET_FILE", self.sandbox.path("secret"))
            }
            Backend::Linstor => self.with_peers(driver).flags(["--backend=linstor"]).env("LS_CONTROLLERS", api),
            Backend::Hcloud => {
                let (id, cloud) = (server_id(index), self.sandbox.path("api"));
                host.shell(&format!("mount --mkdir --bind {}/servers/{id}/dev/disk /dev/disk", cloud.display()))?;
                let driver =
                    self.with_peers(driver).node_id(&id).flags(["--backend=hcloud"]).env("HCLOUD_TOKEN", TOKEN);
                let metadata = format!("{api}/servers/{id}/hetzner/v1/metadata");
                driver.env("HCLOUD_ENDPOINT", format!("{api}/v1")).env("STOWAGE_HCLOUD_METADATA_URL", metadata)
            }
        })
    }

    /// The last node is the one that tests leave alone.
    pub fn controller(&self) -> &Driver {
        self.controller.as_ref().unwrap_or(&self.nodes[2])
    }

    /// Does all that an orchestrator does to give a pod the volume, and returns the target path.
    pub fn mount(&self, index: usize, volume: &Volume) -> Result<PathBuf> {
        let node = &self.nodes[index];
        if self.backend == Backend::Local {
            return Ok(node.mount(volume)?);
        }
        let attached = self.controller().call(ControllerPublishVolumeRequest {
            volume_id: volume.id.clone(),
            node_id: node.node_id().into(),
            volume_capability: Some(volume.capability.clone()),
            ..Default::default()
        })?;
        let (target, publish_context) = (node.target(volume, "pod"), attached.publish_context);
        node.call(proto::NodePublishVolumeRequest { publish_context, ..node.publish_request(volume, &target) })?;
        Ok(target)
    }

    /// The first node comes first, and so serves a disk.
    pub fn mount_everywhere(&self, volume: &Volume) -> Result<[PathBuf; 3]> {
        Ok([self.mount(0, volume)?, self.mount(1, volume)?, self.mount(2, volume)?])
    }

    pub fn unmount(&self, index: usize, volume: &Volume) -> Result<()> {
        let node = &self.nodes[index];
        node.unmount(volume)?;
        if self.backend != Backend::Local {
            let (volume_id, node_id) = (volume.id.clone(), node.node_id().into());
            self.controller().call(ControllerUnpublishVolumeRequest { volume_id, node_id, ..Default::default() })?;
        }
        Ok(())
    }

    /// Also fails if anything is left of the volume.
    pub fn unmount_and_delete(&self, volume: &Volume) -> Result<()> {
        (0..NAMES.len()).try_for_each(|index| self.unmount(index, volume))?;
        self.controller().delete(volume)?;
        let left: Vec<_> =
            self.sandbox.mounts()?.into_iter().filter(|it| it.target.parent() != Some(self.sandbox.root())).collect();
        ensure!(left.is_empty() && servers()?.is_empty(), "a server or mounts are left: {left:?}");
        Ok(())
    }

    /// Ends a driver, and starts it at another address, as the replacement of its pod does.
    pub fn replace_pod(&mut self, index: usize) -> Result<()> {
        self.nodes[index].kill()?;
        let (host, new) = (&mut self.hosts[index], format!("192.0.2.{}", 50 + index));
        host.shell(&format!("ip address del {}/24 dev eth0; ip address add {new}/24 dev eth0", host.address))?;
        host.address = new;
        self.nodes[index].restart()?;
        self.list_peers()
    }

    /// The node falls silent, and its storage is lost to it. Its kernel lives on, with what it had mounted.
    pub fn power_off(&mut self, index: usize) -> Result<()> {
        hosts::set_link(NAMES[index], false)?;
        self.nodes[index].kill()?;
        match self.backend {
            Backend::Local => Ok(()),
            Backend::Linstor => self.control(&format!("nodes/{}/down", NAMES[index]), json!({})).map(drop),
            Backend::Hcloud => {
                self.control(&format!("servers/{}", server_id(index)), json!({"status": "off"})).map(drop)
            }
        }
    }

    pub fn power_on(&mut self, index: usize) -> Result<()> {
        match self.backend {
            Backend::Local => Value::Null,
            Backend::Linstor => self.control(&format!("nodes/{}/up", NAMES[index]), json!({}))?,
            Backend::Hcloud => self.control(&format!("servers/{}", server_id(index)), json!({"status": "running"}))?,
        };
        hosts::set_link(NAMES[index], true)?;
        self.nodes[index].restart()
    }

    /// A null body asks, and any other tells.
    pub fn control(&self, path: &str, body: Value) -> Result<Value> {
        let (http, url) = (http_client()?, format!("http://{IPV4}:{API_PORT}/control/{path}"));
        let request = if body.is_null() { http.get(url) } else { http.post(url).json(&body) };
        Ok(block_on(async { request.send().await?.error_for_status()?.json().await })?)
    }

    /// `stowage WORDS` on a node.
    pub fn stowage(&self, index: usize, words: &str) -> Result<String> {
        let mut command = self.hosts[index].command();
        run(command.arg(STOWAGE).args(words.split(' ')).env("STOWAGE_ENDPOINT", self.nodes[index].socket()))
    }
}

impl Drop for Site<'_> {
    /// After a failure. A mount that outlived its driver would wait for it for ever.
    fn drop(&mut self) {
        for mount in self.sandbox.mounts().unwrap_or_default().iter().filter(|it| it.filesystem == "nfs4") {
            let _ = cmd!("timeout", "5", "umount", "--force", "--lazy", "--no-canonicalize", "-i", mount.target);
        }
    }
}

fn server_id(index: usize) -> String {
    (41 + index).to_string()
}

fn start_stand_in(sandbox: &Sandbox, backend: Backend) -> Result<Option<Process>> {
    let (name, flags): (_, Vec<_>) = match backend {
        Backend::Local => return Ok(None),
        Backend::Linstor => ("linstor", NAMES.map(|name| format!("--node=name={name}")).into()),
        Backend::Hcloud => {
            let servers = (0..NAMES.len()).map(|index| format!("--server=id={},location=fsn1", server_id(index)));
            ("hcloud", servers.chain([format!("--token={TOKEN}"), "--action-seconds=0".into()]).collect())
        }
    };
    let mut command = stand_in(name, &sandbox.path("api"));
    let process = Process::spawn(command.arg(format!("--listen={IPV4}:{API_PORT}")).args(flags).stdout(Stdio::null()))?;
    wait_until("the stand-in listens", || Ok(TcpStream::connect((IPV4, API_PORT)).is_ok()))?;
    Ok(Some(process))
}

/// The process ids of all nodes' NFS servers.
pub fn servers() -> Result<Vec<i32>> {
    let is_server =
        |pid: &i32| fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|path| path.ends_with("ganesha.nfsd"));
    Ok(fs::read_dir("/proc")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .filter(is_server)
        .collect())
}
