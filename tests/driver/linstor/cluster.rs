//! A stand-in LINSTOR cluster, and drivers that run on its satellites.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::PathBuf;

use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::proto::*;
use crate::harness::{Volume, *};

pub const PREFIX: &str = "linstor.csi.linbit.com/";
pub const HOSTNAME: &str = "linbit.com/hostname";
pub const COMPLETED_BY: &str = "Aux/csi-provisioning-completed-by";

/// Two in each zone. All but the last have 10 GiB in `pool_k8s`.
const NODES: [&str; 4] =
    ["name=n1,Aux/zone=a", "name=n2,Aux/zone=a", "name=n3,Aux/zone=b", "name=bare,Aux/zone=b,pool="];

pub const CHANGE: &str = "(POST|PUT|DELETE) .*";
pub const AUTOPLACE: &str = "POST .*/autoplace";
pub const CLONE: &str = "POST .*/clone";
pub const SNAPSHOT: &str = "POST /v1/actions/snapshot/multi";

/// Runs `body` in a sandbox that has a cluster.
pub fn in_cluster(body: impl FnOnce(&Cluster) -> Result<()>) -> Result<()> {
    sandbox(|sandbox| body(&Cluster::start(sandbox)?))
}

pub struct Cluster<'a> {
    pub sandbox: &'a Sandbox,
    pub url: String,
    /// With `--tls`.
    pub secure_url: String,
    pub process: Process,
    http: reqwest::Client,
}

/// Starting it, and drivers for it.
impl<'a> Cluster<'a> {
    pub fn start(sandbox: &'a Sandbox) -> Result<Self> {
        Self::start_with(sandbox, &[])
    }

    pub fn start_with(sandbox: &'a Sandbox, flags: &[&OsStr]) -> Result<Self> {
        Self::of_nodes(sandbox, NODES.map(|node| format!("{node},gib=10")), flags)
    }

    /// Each node is written as the stand-in's `--node` takes it.
    pub fn of_nodes(sandbox: &'a Sandbox, nodes: impl IntoIterator<Item = String>, flags: &[&OsStr]) -> Result<Self> {
        let printed = sandbox.path("linstor-urls");
        let mut command = stand_in("linstor", &sandbox.path("linstor"));
        command.args(flags).args(nodes.into_iter().map(|node| format!("--node={node}")));
        let process = Process::spawn(command.stdout(File::create(&printed)?))?;
        let wanted = 1 + flags.iter().filter(|flag| **flag == "--tls").count();
        wait_until("the stand-in listens", || Ok(fs::read_to_string(&printed)?.matches('\n').count() == wanted))?;
        let printed = fs::read_to_string(printed)?;
        let url = |line| printed.lines().nth(line).unwrap_or_default().to_owned();
        Ok(Self { sandbox, url: url(0), secure_url: url(1), process, http: http_client()? })
    }

    /// The shell reads `command`, in which `$0` is stowage.
    pub fn process(&self, name: &str, command: &str) -> DriverBuilder {
        let builder = self.sandbox.node(name).wrapper(["sh", "-c", &format!("exec {command}")]);
        builder.env("CSI_ENDPOINT", "unix://run/csi.sock").env("LS_CONTROLLERS", &self.url)
    }

    pub fn settings(&self, node: &str) -> DriverBuilder {
        self.process(node, &format!(r#""$0" serve --backend linstor --node-id {node}"#))
    }

    /// A controller and a node in one.
    pub fn driver(&self, node: &str) -> Result<Driver> {
        ready(self.settings(node))
    }
}

/// Watching and disturbing it. The stand-in's `--help` describes the controls.
impl Cluster<'_> {
    /// Gives the status and the body.
    pub fn send(&self, method: Method, path: &str, body: &Value) -> Result<(u16, Value)> {
        block_on(async {
            let response = self.http.request(method, format!("{}/{path}", self.url)).json(body).send().await?;
            Ok((response.status().as_u16(), response.json().await?))
        })
    }

    pub fn call(&self, method: Method, path: &str, body: Value) -> Result<Value> {
        let (status, answer) = self.send(method, path, &body)?;
        ensure!(status < 300, "the stand-in refuses {path}: {answer}");
        Ok(answer)
    }

    pub fn control(&self, path: &str, body: Value) -> Result<Value> {
        self.call(Method::POST, &format!("control/{path}"), body)
    }

    /// `down`, `satellite-down`, `partition` or `up`, noticed at once.
    pub fn node(&self, name: &str, event: &str) -> Result<()> {
        self.control(&format!("nodes/{name}/{event}"), json!({})).map(drop)
    }

    pub fn inject(&self, route: &str, mut fault: Value) -> Result<()> {
        fault["match"] = route.into();
        self.control("faults", fault).map(drop)
    }

    /// Removes the faults, and lets held requests go on.
    pub fn heal(&self) -> Result<()> {
        self.call(Method::DELETE, "control/faults", json!({}))?;
        self.control("release", json!({})).map(drop)
    }

    /// Asking also makes the stand-in look at once who uses its devices.
    pub fn state(&self) -> Result<Value> {
        self.call(Method::GET, "control/state", json!({}))
    }

    pub fn resource(&self, volume: &Volume) -> Result<Value> {
        self.state()?["resources"].get(&volume.id).cloned().with_context(|| format!("LINSTOR has no {}", volume.id))
    }

    /// The names of the `resources` or `groups`.
    pub fn names(&self, kind: &str) -> Result<Vec<String>> {
        Ok(self.state()?[kind].as_object().context("no such list")?.keys().cloned().collect())
    }

    pub fn snapshots(&self) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.state()?["snapshots"].take())?)
    }

    /// The nodes of a volume's replicas, each marked if it has no disk: `n1 n2 n3:tiebreaker bare:diskless`.
    pub fn layout(&self, volume: &Volume) -> Result<String> {
        let resource = self.resource(volume)?;
        let mut words: Vec<_> = (resource["replicas"].as_object().into_iter().flatten())
            .map(|(node, replica)| {
                let mark = ["deleting", "tiebreaker", "diskless"].into_iter().find(|mark| replica[mark] == true);
                mark.map_or(node.clone(), |mark| format!("{node}:{mark}"))
            })
            .collect();
        words.sort_by_key(|word| (word.contains(':'), word.clone()));
        Ok(words.join(" "))
    }

    pub fn device(&self, volume: &Volume, node: &str) -> Result<PathBuf> {
        Ok(self.resource(volume)?["replicas"][node]["device"].as_str().context("the node has no device")?.into())
    }

    /// The requests so far that were not reads.
    pub fn changes(&self) -> Result<Vec<Value>> {
        let log: Vec<Value> =
            serde_json::from_value(self.call(Method::GET, "control/requests", json!({}))?["log"].take())?;
        Ok(log.into_iter().filter(|one| !one["route"].as_str().is_some_and(|route| route.starts_with("GET"))).collect())
    }

    /// A volume as the upstream driver left it, and the ids of its snapshots.
    pub fn seed(&self, kind: Kind, mut seed: Value) -> Result<(Volume, Vec<String>)> {
        seed["filesystem"] = kind.fs_type().into();
        seed["size_kib"] = (kind.small_size() / 1024).into();
        let mut left = self.control("volumes", seed)?;
        let mut volume = Volume::with_id(left["id"].as_str().context("no id")?, kind);
        volume.created.volume_context = serde_json::from_value(left["volume_context"].take())?;
        Ok((volume, serde_json::from_value(left["snapshot_ids"].take())?))
    }

    /// Fails unless LINSTOR is as it was at the start.
    pub fn expect_empty(&self) -> Result<()> {
        let left = [self.names("resources")?, self.names("groups")?].concat();
        ensure!(left == ["DfltRscGrp"], "LINSTOR still has {left:?}");
        self.sandbox.expect_loop_devices(0)
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        if self.process.signal(Signal::TERM).is_ok() {
            let _ = self.process.wait();
        }
    }
}

/// A request in the class of three replicas.
pub fn wish(name: &str, kind: Kind) -> NewVolume {
    class(name, kind, &[("autoPlace", "3"), ("storagePool", "pool_k8s")])
}

pub fn class(name: &str, kind: Kind, parameters: &[(&str, &str)]) -> NewVolume {
    let mut wish = NewVolume::new(name, kind);
    wish.request.parameters = topology(parameters).segments;
    wish
}

/// The calls of a driver that attaches, and does not stage.
pub trait Attaching {
    fn attach_to(&self, volume: &Volume, node: &str) -> Reply<ControllerPublishVolumeResponse>;
    fn detach_from(&self, volume: &Volume, node: &str) -> Reply<()>;
    /// Attaches the volume to this driver's node, and gives the request that would publish it there.
    fn prepare(&self, volume: &Volume, pod: &str) -> Reply<NodePublishVolumeRequest>;
    /// Attaches and publishes, and gives the target path.
    fn bring_up(&self, volume: &Volume) -> Reply<PathBuf>;
    fn take_down(&self, volume: &Volume) -> Reply<()>;
    /// Creates a volume whose payload is its name, and leaves it detached.
    fn filled(&self, wish: NewVolume) -> Result<Volume>;
    /// Mounts the volume just to read its payload.
    fn expect_content(&self, volume: &Volume, label: &str) -> Result<()>;
}

impl Attaching for Driver {
    fn attach_to(&self, volume: &Volume, node: &str) -> Reply<ControllerPublishVolumeResponse> {
        self.call(ControllerPublishVolumeRequest {
            volume_id: volume.id.clone(),
            node_id: node.into(),
            volume_capability: Some(volume.capability.clone()),
            volume_context: volume.created.volume_context.clone(),
            ..Default::default()
        })
    }

    fn detach_from(&self, volume: &Volume, node: &str) -> Reply<()> {
        let (volume_id, node_id) = (volume.id.clone(), node.into());
        self.call(ControllerUnpublishVolumeRequest { volume_id, node_id, ..Default::default() }).map(drop)
    }

    fn prepare(&self, volume: &Volume, pod: &str) -> Reply<NodePublishVolumeRequest> {
        Ok(NodePublishVolumeRequest {
            publish_context: self.attach_to(volume, self.node_id())?.publish_context,
            staging_target_path: String::new(),
            ..self.publish_request(volume, &self.target(volume, pod))
        })
    }

    fn bring_up(&self, volume: &Volume) -> Reply<PathBuf> {
        self.call(self.prepare(volume, "pod")?).map(|_| self.target(volume, "pod"))
    }

    fn take_down(&self, volume: &Volume) -> Reply<()> {
        self.unpublish(volume, &self.target(volume, "pod"))?;
        self.detach_from(volume, self.node_id())
    }

    fn filled(&self, wish: NewVolume) -> Result<Volume> {
        let label = wish.request.name.clone();
        let volume = self.create_with(wish)?;
        write_payload(&self.bring_up(&volume)?, &label)?;
        self.take_down(&volume)?;
        Ok(volume)
    }

    fn expect_content(&self, volume: &Volume, label: &str) -> Result<()> {
        expect_payload(&self.bring_up(volume)?, label)?;
        Ok(self.take_down(volume)?)
    }
}
