//! Failover on LINSTOR, where the proof is DRBD's quorum.

use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use reqwest::Method;
use serde_json::json;

use super::stage::{Stage, add_volume};
use crate::harness::*;
use crate::hcloud::cloud::Orchestrate;
use crate::linstor::cluster::{Attaching, Cluster};

const DRIVER: &str = "linstor.stowage.csi";
/// As a real kubelet's.
const LEASE_SECONDS: u32 = 40;
const QUORUM: &str = "DrbdOptions/Resource/quorum";
const NODES: [&str; 3] = ["n1", "n2", "n3"];

struct Story<'a> {
    stage: Stage,
    controller: Driver,
    linstor: Cluster<'a>,
}

impl<'a> Story<'a> {
    /// Pods can run on `n1` and `n2`. Failover is on without being asked for.
    fn start(sandbox: &'a Sandbox) -> Result<Self> {
        let linstor = Cluster::of_nodes(sandbox, NODES.map(|node| format!("name={node}")), &[])?;
        let stage = Stage::start(sandbox, DRIVER, &NODES.map(|node| (node, node)), LEASE_SECONDS)?;
        stage.api.kubectl(&["cordon", "n3"])?;
        let controller = sandbox.node("controller").flags(["--backend=linstor"]).env("LS_CONTROLLERS", &linstor.url);
        let controller = ready(stage.controller(controller)?)?;
        Ok(Self { stage, controller, linstor })
    }

    fn claim(&self, name: &str, replicas: &[&str]) -> Result<Volume> {
        self.linstor.control("volumes", json!({ "name": name, "nodes": replicas }))?;
        self.stage.claim(name, name).map(|()| Volume::with_id(name, Kind::Ext4))
    }

    fn mount(&self, volume: &Volume, node: &str) -> Result<(Driver, PathBuf)> {
        let settings = self.linstor.sandbox.node(node).flags(["--backend=linstor", "--mode=node"]);
        let driver = ready(settings.env("LS_CONTROLLERS", &self.linstor.url))?;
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
        story.linstor.node("n1", "down")?;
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

        story.linstor.node("n1", "up")?;
        assert!(write_payload(&stale, "stale").is_err());
        lost.unpublish(&data, &stale)?;
        api.wait_for_event("n1", "FailoverNodeBack")?;
        stage.expect_untouched("paired", &spared, "n1")?;
        heir.unpublish(&data, &fresh)?;
        expect_payload(&heir.mount_with(heir.mount_request(&data, "pod"))?, "newer")?;

        // A forced demotion under pods that run, on a node that is connected.
        let bare = story.claim("kept", &NODES)?;
        let (evicted, kept) = (stage.pod_of("data")?.0, stage.run_bare_pod("kept", "n2")?);
        heir.mount_with(heir.mount_request(&bare, "pod"))?;
        for (pod, resource) in [(&evicted, "data"), (&kept, "kept")] {
            api.patch_status(&format!("pod/{pod}"), json!({ "phase": "Running" }))?;
            story.linstor.control("nodes/n2/demote", json!({ "resource": resource }))?;
        }
        assert!(api.wait_for_event(&evicted, "FailoverEvictedPod")?.contains("demoted by force"));
        assert_eq!(api.get(&format!("pod/{evicted}"))?["metadata"]["deletionGracePeriodSeconds"], 30);
        assert!(api.wait_for_event(&kept, "FailoverNotEvicted")?.contains("no controller"));
        stage.expect_untouched("kept", &kept, "n2")
    })
}

#[test]
fn a_new_leader_does_not_wait_for_a_kubelet_that_it_saw_fall_silent_as_a_standby() -> Result<()> {
    sandbox(|sandbox| {
        let mut story = Story::start(sandbox)?;
        story.claim("data", &NODES)?;
        story.stage.deploy("data", "n1", |_| {})?;
        let standby = sandbox.node("standby").flags(["--backend=linstor"]).env("LS_CONTROLLERS", &story.linstor.url);
        let _standby = ready(story.stage.controller(standby)?)?;

        story.stage.set_beating("n1", false);
        // A renewal is due after a quarter of the lease, and late a little after that.
        sleep(Duration::from_secs(LEASE_SECONDS.into()) / 3);
        story.controller.terminate()?;
        story.linstor.node("n1", "down")?;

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
        // As LINSTOR up to 1.30 has it, with nothing on the definition.
        let inherited = json!({ "override_props": { "DrbdOptions/auto-quorum": "disabled", QUORUM: "majority" } });
        story.linstor.call(Method::POST, "v1/controller/properties", inherited)?;
        let data = story.claim("data", &NODES)?;
        assert_eq!(story.linstor.resource(&data)?["props"].get(QUORUM), None);
        let pod = stage.deploy("data", "n1", |_| {})?;
        let (_node, target) = story.mount(&data, "n1")?;
        let expect_decision = |reason: &str, fragment: &str| {
            stage.wait_until_said("n1", reason, fragment)?;
            stage.expect_untouched("data", &pod, "n1")
        };

        story.linstor.node("n1", "satellite-down")?;
        expect_decision("FailoverNotNeeded", "the storage has lost touch")?;
        write_payload(&target, "only the satellite is down")?;

        stage.set_ready("n2", false)?;
        expect_decision("FailoverMostNodesLost", "2 of 3 nodes")?;

        stage.set_ready("n2", true)?;
        story.linstor.node("n1", "up")?;
        stage.set_beating("n1", false);
        stage.set_ready("n1", false)?;
        expect_decision("FailoverNotNeeded", "it is not Ready")?;
        write_payload(&target, "only the kubelet is down")?;

        story.linstor.node("n3", "partition")?;
        story.linstor.node("n1", "partition")?;
        expect_decision("FailoverNoQuorum", "data")?;

        story.linstor.node("n3", "up")?;
        stage.wait_until_attached("data", "n2")?;
        assert_eq!(api.find(&format!("pod/{pod}"))?, None);
        Ok(())
    })
}

#[test]
fn a_volume_leaves_a_node_that_is_cut_off_only_if_the_quorum_that_the_node_inherits_is_safe() -> Result<()> {
    sandbox(|sandbox| {
        let linstor = Cluster::of_nodes(sandbox, NODES.map(|node| format!("name={node}")), &[])?;
        let set = |rule: &str| json!({ "override_props": { "DrbdOptions/auto-quorum": "disabled", QUORUM: rule } });
        linstor.call(Method::POST, "v1/controller/properties", set("majority"))?;
        let (data, _) = linstor.seed(Kind::Ext4, json!({ "name": "data", "nodes": NODES }))?;
        let driver = linstor.driver("n1")?;
        driver.bring_up(&data)?;
        linstor.node("n1", "partition")?;
        let expect_refusal = || driver.attach_to(&data, "n2").assert_fails(Code::FailedPrecondition, "on node n1");
        driver.attach_to(&data, "n2")?;

        // Each level outranks the one before.
        linstor.control("nodes/n1/properties", json!({ "props": { QUORUM: "off" } }))?;
        expect_refusal();
        let group = linstor.resource(&data)?["group"].as_str().context("no group")?.to_owned();
        linstor.call(Method::PUT, &format!("v1/resource-groups/{group}"), set("majority"))?;
        assert_eq!(linstor.resource(&data)?["props"].get(QUORUM), None);
        driver.attach_to(&data, "n2")?;
        linstor.control("nodes/n1/properties", json!({ "resource": "data", "props": { QUORUM: "1" } }))?;
        expect_refusal();
        Ok(())
    })
}
