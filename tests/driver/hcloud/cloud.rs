//! A stand-in Hetzner project with three servers, and drivers that run on them.

use std::collections::BTreeMap;
use std::fs;
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Stdio;

use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::proto::*;
use crate::harness::{Volume, *};

pub const TOKEN: &str = "Tq7sandboxOnlyTokenThatNoLogMayHold0123456789abcdefghijklmnopqrs";
pub const LOCATION: &str = "csi.hetzner.cloud/location";

/// Two servers in fsn1, and one in hel1.
pub const FIRST: u64 = 41;
pub const SECOND: u64 = 42;
pub const FAR: u64 = 43;

pub const CREATE: &str = "POST /volumes";
pub const GET: &str = "GET /volumes/{id}";
pub const DELETE: &str = "DELETE /volumes/{id}";
pub const ATTACH: &str = "POST /volumes/{id}/actions/attach";
pub const DETACH: &str = "POST /volumes/{id}/actions/detach";
pub const RESIZE: &str = "POST /volumes/{id}/actions/resize";
pub const POLL: &str = "GET /actions";

/// Runs `body` in a sandbox that has a project.
pub fn in_cloud(body: impl FnOnce(&Cloud) -> Result<()>) -> Result<()> {
    sandbox(|sandbox| body(&Cloud::start(sandbox)?))
}

pub struct Cloud<'a> {
    pub sandbox: &'a Sandbox,
    pub url: String,
    pub process: Process,
    http: reqwest::Client,
}

impl<'a> Cloud<'a> {
    /// Its actions take no time until a test says otherwise.
    pub fn start(sandbox: &'a Sandbox) -> Result<Self> {
        make_dev_private()?;
        let address = sandbox.free_address();
        let mut command = stand_in("hcloud", &sandbox.path("cloud"));
        command.args(["--listen", &address.to_string(), "--token", TOKEN, "--action-seconds", "0"]);
        for (id, location) in [(FIRST, "fsn1"), (SECOND, "fsn1"), (FAR, "hel1")] {
            command.args(["--server", &format!("id={id},location={location},address=127.0.0.{id}")]);
        }
        let process = Process::spawn(command.stdout(Stdio::null()))?;
        wait_until("the stand-in listens", || Ok(TcpStream::connect(address).is_ok()))?;
        Ok(Self { sandbox, url: format!("http://{address}"), process, http: http_client()? })
    }

    /// The variables that keep a process on `server` away from the real API and metadata service.
    pub fn addresses(&self, server: u64) -> [(&'static str, String); 2] {
        let metadata = format!("{}/servers/{server}/hetzner/v1/metadata", self.url);
        [("HCLOUD_ENDPOINT", format!("{}/v1", self.url)), ("STOWAGE_HCLOUD_METADATA_URL", metadata)]
    }

    /// The folder that `server` sees as `/dev/disk`.
    pub fn disks(&self, server: u64) -> PathBuf {
        self.sandbox.path(format!("cloud/servers/{server}/dev/disk"))
    }

    /// Words to put before a command, so that it sees the disks of `server` alone.
    pub fn on(&self, server: u64) -> Vec<String> {
        let (bind, disks) = (r#"mount --bind "$0" /dev/disk && exec "$@""#, self.disks(server).display().to_string());
        ["unshare", "--mount", "--propagation", "unchanged", "sh", "-c", bind, &disks].map(String::from).into()
    }

    /// A driver with no token. The shell reads `command`, in which `$0` is stowage.
    pub fn process(&self, name: &str, server: u64, command: &str) -> Result<DriverBuilder> {
        let kubelet = self.sandbox.folder(format!("{name}/kubelet"))?;
        if mounts_at(&kubelet)?.is_empty() {
            cmd!("mount", "--bind", "--make-shared", kubelet, kubelet)?;
        }
        let builder = self.sandbox.node(name).socket(self.sandbox.path(format!("{name}/csi/csi.sock")));
        let builder = builder.wrapper(self.on(server)).wrapper(["sh", "-c", &format!("exec {command}")]);
        let variables = self.addresses(server).into_iter().chain([("CSI_ENDPOINT", "unix://csi/csi.sock".into())]);
        Ok(variables.fold(builder, |builder, (name, value)| builder.env(name, value)))
    }

    pub fn settings(&self, server: u64) -> Result<DriverBuilder> {
        let command = r#""$0" serve --backend hcloud"#;
        Ok(self.process(&format!("server-{server}"), server, command)?.env("HCLOUD_TOKEN", TOKEN))
    }

    /// A controller and a node in one.
    pub fn driver(&self, server: u64) -> Result<Driver> {
        ready(self.settings(server)?)
    }

    pub fn control(&self, method: Method, path: &str, body: Value) -> Result<Value> {
        block_on(async {
            let response = self.http.request(method, format!("{}/control/{path}", self.url)).json(&body).send().await?;
            ensure!(response.status().is_success(), "the stand-in refuses {path}: {}", response.text().await?);
            Ok(response.json().await?)
        })
    }

    /// Attaches the volume to `server`, or detaches it, as a driver that knows nothing of stowage's labels does.
    pub fn move_to(&self, volume: &Volume, server: Option<u64>) -> Result<()> {
        let (verb, body) = server.map_or(("detach", json!({})), |server| ("attach", json!({"server": server})));
        let request = self.http.post(format!("{}/v1/volumes/{}/actions/{verb}", self.url, volume.id));
        block_on(async { request.bearer_auth(TOKEN).json(&body).send().await?.error_for_status() })?;
        wait_until("the action has ended", || Ok(self.holder(volume)? == server))
    }

    pub fn set(&self, settings: Value) -> Result<()> {
        self.control(Method::POST, "settings", settings).map(drop)
    }

    /// The stand-in's `--help` lists the faults.
    pub fn inject(&self, route: &str, mut fault: Value) -> Result<()> {
        fault["match"] = route.into();
        self.control(Method::POST, "faults", fault).map(drop)
    }

    pub fn heal(&self) -> Result<()> {
        self.control(Method::DELETE, "faults", json!({})).map(drop)
    }

    pub fn finish_actions(&self) -> Result<()> {
        self.control(Method::POST, "finish", json!({})).map(drop)
    }

    pub fn destroy(&self, server: u64) -> Result<()> {
        self.control(Method::DELETE, &format!("servers/{server}"), json!({})).map(drop)
    }

    /// A volume that stowage did not make, and what the orchestrator stored about it.
    pub fn seed(&self, kind: Kind, wish: Value) -> Result<(Volume, Value)> {
        let stored = self.control(Method::POST, "volumes", wish)?;
        Ok((Volume::with_id(&stored["id"].to_string(), kind), stored))
    }

    fn list(&self, path: &str, field: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.control(Method::GET, path, json!({}))?[field].take())?)
    }

    pub fn volumes(&self) -> Result<Vec<Value>> {
        self.list("state", "volumes")
    }

    /// What Hetzner knows of the volume.
    pub fn record(&self, volume: &Volume) -> Result<Value> {
        let id: u64 = volume.id.parse()?;
        self.volumes()?.into_iter().find(|one| one["id"] == id).context("the project has no such volume")
    }

    pub fn holder(&self, volume: &Volume) -> Result<Option<u64>> {
        Ok(self.record(volume)?["server"].as_u64())
    }

    pub fn image(&self, volume: &Volume) -> PathBuf {
        self.sandbox.path(format!("cloud/{}.img", volume.id))
    }

    pub fn requests(&self) -> Result<Vec<Value>> {
        self.list("requests", "log")
    }

    pub fn forget_requests(&self) -> Result<()> {
        self.control(Method::DELETE, "requests", json!({})).map(drop)
    }

    pub fn counts(&self) -> Result<BTreeMap<String, usize>> {
        Ok(serde_json::from_value(self.control(Method::GET, "requests", json!({}))?["by_route"].take())?)
    }

    pub fn count(&self, route: &str) -> Result<usize> {
        Ok(self.counts()?.get(route).copied().unwrap_or(0))
    }

    pub fn wait_for(&self, route: &str, count: usize) -> Result<()> {
        wait_until(&format!("the API has had {count} of {route}"), || Ok(self.count(route)? >= count))
    }
}

/// The machine's own `/dev` is to get no links.
fn make_dev_private() -> Result<()> {
    let script = r#"
        kept=$(mktemp -d) && mount -t tmpfs -o mode=755 dev "$kept"
        cp -a /dev/null /dev/zero /dev/random /dev/urandom /dev/loop-control "$kept"
        ln -s /proc/self/fd "$kept/fd" && mkdir "$kept/disk"
        mount --move "$kept" /dev && rmdir "$kept"
    "#;
    cmd!("sh", "-ec", script).map(drop)
}

/// A request with no size and no parameters.
pub fn wish(name: &str, kind: Kind) -> NewVolume {
    let mut wish = NewVolume::new(name, kind);
    (wish.request.capacity_range, wish.request.parameters) = Default::default();
    wish
}

pub fn attach_request(volume: &Volume, server: u64) -> ControllerPublishVolumeRequest {
    let (volume_id, volume_capability) = (volume.id.clone(), Some(volume.capability.clone()));
    ControllerPublishVolumeRequest { volume_id, node_id: server.to_string(), volume_capability, ..Default::default() }
}

pub fn detach_request(volume: &Volume, server: u64) -> ControllerUnpublishVolumeRequest {
    ControllerUnpublishVolumeRequest { volume_id: volume.id.clone(), node_id: server.to_string(), ..Default::default() }
}

/// The calls of an orchestrator whose driver attaches and does not stage.
pub trait Orchestrate {
    fn client(&self) -> &Client;

    fn provision(&self, name: &str) -> Reply<Volume> {
        self.client().create_with(wish(name, Kind::Ext4))
    }

    fn attach(&self, volume: &Volume, server: u64) -> Reply<ControllerPublishVolumeResponse> {
        self.client().call(attach_request(volume, server))
    }

    fn detach(&self, volume: &Volume, server: u64) -> Reply<()> {
        self.client().call(detach_request(volume, server)).map(drop)
    }

    /// Has no publish context, so the node must find the disk by the volume's id.
    fn mount_request(&self, volume: &Volume, pod: &str) -> NodePublishVolumeRequest {
        let request = self.client().publish_request(volume, &self.client().target(volume, pod));
        NodePublishVolumeRequest { staging_target_path: String::new(), ..request }
    }

    fn mount_with(&self, request: NodePublishVolumeRequest) -> Reply<PathBuf> {
        let target = PathBuf::from(&request.target_path);
        self.client().call(request).map(|_| target)
    }

    /// Attaches through `controller`, mounts on this node, and returns the target path.
    fn bring_up_through(&self, controller: &Client, volume: &Volume) -> Reply<PathBuf> {
        let node_id = self.client().call(NodeGetInfoRequest {})?.node_id;
        let attached = controller.call(ControllerPublishVolumeRequest { node_id, ..attach_request(volume, 0) })?;
        let publish_context = attached.publish_context;
        self.mount_with(NodePublishVolumeRequest { publish_context, ..self.mount_request(volume, "pod") })
    }

    fn bring_up(&self, volume: &Volume) -> Reply<PathBuf> {
        self.bring_up_through(self.client(), volume)
    }

    /// Undoes [`Self::bring_up`].
    fn take_down(&self, volume: &Volume) -> Result<()> {
        let target = self.client().target(volume, "pod");
        self.client().unpublish(volume, &target)?;
        ensure!(!fs::exists(&target)?, "{target:?} is left");
        Ok(self.detach(volume, self.client().call(NodeGetInfoRequest {})?.node_id.parse()?)?)
    }
}

impl Orchestrate for Client {
    fn client(&self) -> &Client {
        self
    }
}
