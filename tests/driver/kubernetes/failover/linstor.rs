//! Failover on LINSTOR, where the proof is DRBD's quorum.

use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use super::stage::{Stage, add_volume};
use crate::harness::*;
use crate::hcloud::cloud::{Orchestrate, ready, repository};

const DRIVER: &str = "linstor.stowage.csi";
/// As a real kubelet's.
const LEASE_SECONDS: u32 = 40;
const NODES: [&str; 3] = ["n1", "n2", "n3"];

struct Story<'a> {
    sandbox: &'a Sandbox,
    stage: Stage,
    url: String,
    controller: Driver,
    _linstor: Process,
}

impl<'a> Story<'a> {
    /// Pods can run on `n1` and `n2`. Failover is on without being asked for.
    fn start(sandbox: &'a Sandbox) -> Result<Self> {
        let address = sandbox.free_address();
        let mut command = Command::new("/usr/bin/python3");
        command.arg("-B").arg(repository("tests/standins/linstor")).arg("--state").arg(sandbox.path("linstor"));
        command.arg(format!("--listen={address}")).args(NODES.map(|node| format!("--node=name={node}")));
        let linstor = Process::spawn(command.stdout(Stdio::null()))?;
        wait_until("the stand-in listens", || Ok(TcpStream::connect(address).is_ok()))?;
        let stage = Stage::start(sandbox, DRIVER, &NODES.map(|node| (node, node)), LEASE_SECONDS)?;
        stage.api.kubectl(&["cordon", "n3"])?;
        let url = format!("http://{address}");
        let controller = sandbox.node("controller").flags(["--backend=linstor"]).env("LS_CONTROLLERS", &url);
        let controller = ready(stage.controller(controller)?)?;
        Ok(Self { sandbox, stage, url, controller, _linstor: linstor })
    }

    fn control(&self, path: &str, body: Value) -> Result<Value> {
        let url = format!("{}/control/{path}", self.url);
        Ok(cmd!("busybox", "wget", "-qO-", "--post-data", body.to_string(), url)?.parse()?)
    }

    fn disturb(&self, node: &str, event: &str) -> Result<()> {
        self.control(&format!("nodes/{node}/{event}"), json!({})).map(drop)
    }

    fn claim(&self, name: &str, replicas: &[&str]) -> Result<Volume> {
        self.control("volumes", json!({ "name": name, "nodes": replicas }))?;
        self.stage.claim(name, name).map(|()| Volume::with_id(name, Kind::Ext4))
    }

    fn mount(&self, volume: &Volume, node: &str) -> Result<(Driver, PathBuf)> {
        let settings = self.sandbox.node(node).flags(["--backend=linstor", "--mode=node"]);
        let driver = ready(settings.env("LS_CONTROLLERS", &self.url))?;
        let target = driver.mount_with(driver.mount_request(volume, "pod"))?;
        Ok((driver, target))
    }
}

#[test]
fn pods_leave_a_dead_node_that_still_looks_ready_and_it_returns_clean() -> Result<()> {
    sandbox(|sandbox| {
        let story = Story::start(sandbox)?;
        let (stage, api) = (&story.stage, &story.stage.api);
        let data = story.claim("data", &NODES)?;
        story.claim("paired", &NODES)?;
        story.claim("unguarded", &["n1"])?;
        let second = json!({ "persistentVolumeClaim": { "claimName": "unguarded" } });
        let pod = stage.deploy("data", "n1", |_| {})?;
        let spared = stage.deploy("paired", "n1", |pod| add_volume(pod, second))?;
        let (lost, stale) = story.mount(&data, "n1")?;
        write_payload(&stale, "synced")?;

        // Kubernetes sees nothing wrong, so it is the storage's word alone that counts.
        story.disturb("n1", "down")?;
        stage.wait_until_attached("data", "n2")?;
        assert_eq!((stage.pod_of("data")?.1.as_str(), stage.taints("n1")?), ("n2", json!([stage.own_taint()])));
        assert!(api.wait_for_event("n1", "FailoverWaiting")?.contains("its kubelet answers"));
        api.wait_for_event(&pod, "FailoverDeletedPod")?;
        assert!(api.wait_for_event("n1", "FailoverUnprovable")?.contains("unguarded"));
        assert!(api.wait_for_event(&spared, "FailoverSparedPod")?.contains("unguarded"));
        stage.expect_in_place("paired", &spared, "n1")?;
        let (heir, fresh) = story.mount(&data, "n2")?;
        expect_payload(&fresh, "synced")?;
        write_payload(&fresh, "newer")?;
        assert_eq!(stage.times_said("n1", "FailoverNodeBack")?, 0);

        story.disturb("n1", "up")?;
        assert!(write_payload(&stale, "stale").is_err());
        lost.unpublish(&data, &stale)?;
        api.wait_for_event("n1", "FailoverNodeBack")?;
        stage.expect_untouched("paired", &spared, "n1")?;
        heir.unpublish(&data, &fresh)?;
        expect_payload(&heir.mount_with(heir.mount_request(&data, "pod"))?, "newer")
    })
}

#[test]
fn a_new_leader_does_not_wait_for_a_kubelet_that_it_saw_fall_silent_as_a_standby() -> Result<()> {
    sandbox(|sandbox| {
        let mut story = Story::start(sandbox)?;
        story.claim("data", &NODES)?;
        story.stage.deploy("data", "n1", |_| {})?;
        let standby = sandbox.node("standby").flags(["--backend=linstor"]).env("LS_CONTROLLERS", &story.url);
        let _standby = ready(story.stage.controller(standby)?)?;

        story.stage.set_beating("n1", false);
        // A renewal is due after a quarter of the lease, and late a little after that.
        sleep(Duration::from_secs(LEASE_SECONDS.into()) / 3);
        story.controller.terminate()?;
        story.disturb("n1", "down")?;

        story.stage.wait_until_attached("data", "n2")?;
        assert_eq!(story.stage.times_said("n1", "FailoverWaiting")?, 0);
        Ok(())
    })
}

#[test]
fn nothing_moves_unless_the_other_replicas_have_lost_the_node_and_have_quorum() -> Result<()> {
    sandbox(|sandbox| {
        let story = Story::start(sandbox)?;
        let (stage, api) = (&story.stage, &story.stage.api);
        let data = story.claim("data", &NODES)?;
        let pod = stage.deploy("data", "n1", |_| {})?;
        let (_node, target) = story.mount(&data, "n1")?;
        let expect_decision = |reason: &str, fragment: &str| {
            stage.wait_until_said("n1", reason, fragment)?;
            stage.expect_untouched("data", &pod, "n1")
        };

        story.disturb("n1", "satellite-down")?;
        expect_decision("FailoverNotNeeded", "the storage has lost touch")?;
        write_payload(&target, "only the satellite is down")?;

        stage.set_ready("n2", false)?;
        expect_decision("FailoverMostNodesLost", "2 of 3 nodes")?;

        stage.set_ready("n2", true)?;
        story.disturb("n1", "up")?;
        stage.set_beating("n1", false);
        stage.set_ready("n1", false)?;
        expect_decision("FailoverNotNeeded", "it is not Ready")?;
        write_payload(&target, "only the kubelet is down")?;

        story.disturb("n3", "partition")?;
        story.disturb("n1", "partition")?;
        expect_decision("FailoverNoQuorum", "data")?;

        story.disturb("n3", "up")?;
        stage.wait_until_attached("data", "n2")?;
        assert_eq!(api.find(&format!("pod/{pod}"))?, None);
        Ok(())
    })
}
