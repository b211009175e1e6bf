//! Failover on Hetzner Cloud, where the proof is a server that is off and a volume that is detached.

use std::fs;
use std::time::Instant;

use reqwest::Method;
use serde_json::json;

use super::stage::{FOREIGN_VOLUME, Stage, add_volume};
use crate::harness::*;
use crate::hcloud::cloud::*;

const DRIVER: &str = "hcloud.stowage.csi";
/// A fifth of a real kubelet's, so that a silent node is suspected after five seconds.
const LEASE_SECONDS: u32 = 8;
const LOOK: &str = "GET /servers/{id}";

fn set_status(cloud: &Cloud, server: u64, status: &str) -> Result<()> {
    cloud.control(Method::POST, &format!("servers/{server}"), json!({ "status": status })).map(drop)
}

/// Pods can run on the nodes `first` and `second`. The node `far` only counts as one.
fn start(cloud: &Cloud) -> Result<(Stage, Driver)> {
    let ids = [FIRST, SECOND, FAR].map(|server| server.to_string());
    let stage = Stage::start(
        cloud.sandbox,
        DRIVER,
        &[("first", &ids[0]), ("second", &ids[1]), ("far", &ids[2])],
        LEASE_SECONDS,
    )?;
    stage.api.kubectl(&["cordon", "far"])?;
    let controller = ready(stage.controller(cloud.settings(SECOND)?)?.env("STOWAGE_FAILOVER", " True\n"))?;
    Ok((stage, controller))
}

fn claim(stage: &Stage, controller: &Driver, name: &str) -> Result<Volume> {
    let volume = controller.provision(name)?;
    stage.claim(name, &volume.id).map(|()| volume)
}

#[test]
fn pods_leave_a_server_only_once_it_is_off_and_only_if_that_is_safe() -> Result<()> {
    in_cloud(|cloud| {
        let (stage, mut controller) = start(cloud)?;
        let api = &stage.api;
        let [data, spared @ ..] = ["data", "bare", "opted-out", "host"].map(|name| claim(&stage, &controller, name));
        let data = data?;
        let pod = stage.deploy("data", "first", |_| {})?;
        let opt_out = json!({ "drbd.linbit.com/ignore-fail-over": "" });
        let host_path = json!({ "hostPath": { "path": "/srv" } });
        let staying = [
            ("bare", stage.run_bare_pod("bare", "first")?, "no controller"),
            ("opted-out", stage.deploy("opted-out", "first", |pod| pod["metadata"]["annotations"] = opt_out)?, "annot"),
            ("host", stage.deploy("host", "first", |pod| add_volume(pod, host_path))?, "volume second"),
        ];
        cloud.forget_requests()?;

        let silenced = Instant::now();
        stage.set_beating("first", false);
        assert!(api.wait_for_event("first", "FailoverNotNeeded")?.contains("running"));
        stage.expect_untouched("data", &pod, "first")?;
        assert!(cloud.requests()?.len() as u64 <= 1 + silenced.elapsed().as_secs() / 10, "{:?}", cloud.counts()?);

        let theirs = json!({ "key": "example.com/theirs", "effect": "PreferNoSchedule" });
        api.patch("node/second", json!({ "spec": { "taints": [theirs] } }))?;
        api.patch("node/first", json!({ "spec": { "taints": [theirs] } }))?;
        set_status(cloud, FIRST, "off")?;
        stage.wait_until_attached("data", "second")?;
        assert_eq!((stage.pod_of("data")?.1.as_str(), cloud.holder(&data)?), ("second", Some(SECOND)));
        assert_eq!(stage.taints("first")?, json!([theirs, stage.own_taint()]));
        assert_eq!(api.get("node/first")?["status"]["volumesInUse"][0], FOREIGN_VOLUME);
        api.wait_for_event(&pod, "FailoverDeletedPod")?;
        for ((claim, pod, reason), volume) in staying.iter().zip(spared) {
            assert!(api.wait_for_event(pod, "FailoverSparedPod")?.contains(reason), "{claim}");
            stage.expect_in_place(claim, pod, "first")?;
            assert_eq!((cloud.holder(&volume?)?, stage.times_said(pod, "FailoverSparedPod")?), (Some(FIRST), 1));
        }
        assert_eq!(stage.times_said("first", "FailoverNotNeeded")?, 4, "one for each volume");

        // To a new leader the dead node is Ready, and its Lease has not been seen to stop.
        controller.terminate()?;
        controller.restart()?;
        wait_until("the new leader has looked", || Ok(stage.times_said("bare", "FailoverSparedPod")? == 2))?;
        assert_eq!(stage.times_said("first", "FailoverNodeBack")?, 0);

        api.kubectl(&["delete", "pod/bare", "--force"])?;
        let held = || anyhow::Ok(cloud.volumes()?.iter().filter(|volume| volume["server"] == FIRST).count());
        wait_until("the volume of a pod that is deleted by hand is freed", || Ok(held()? == 2))?;

        set_status(cloud, FIRST, "running")?;
        stage.set_beating("first", true);
        api.wait_for_event("first", "FailoverNodeBack")?;
        assert_eq!(stage.taints("first")?, json!([theirs]));
        Ok(())
    })
}

#[test]
fn a_failover_that_is_cut_short_is_undone_or_finished_by_the_next_leader() -> Result<()> {
    in_cloud(|cloud| {
        let (stage, mut controller) = start(cloud)?;
        let (api, data) = (&stage.api, claim(&stage, &controller, "data")?);
        let pod = stage.deploy("data", "first", |_| {})?;
        let kill_after_the_detach = |controller: &mut Driver| {
            cloud.inject(DETACH, json!({ "delay": 60 }))?;
            set_status(cloud, FIRST, "off")?;
            stage.set_ready("first", false)?;
            wait_until("the volume is detached", || Ok(cloud.holder(&data)?.is_none()))?;
            controller.kill()?;
            // Spares the wait for the Lease to run out.
            api.delete("lease/hcloud-stowage-csi")?;
            stage.expect_in_place("data", &pod, "first")
        };

        kill_after_the_detach(&mut controller)?;
        set_status(cloud, FIRST, "running")?;
        stage.set_ready("first", true)?;
        controller.restart()?;
        api.wait_for_event("first", "FailoverNodeBack")?;
        wait_until("the server has its volume again", || Ok(cloud.holder(&data)? == Some(FIRST)))?;
        stage.expect_untouched("data", &pod, "first")?;

        kill_after_the_detach(&mut controller)?;
        controller.restart()?;
        stage.wait_until_attached("data", "second")?;
        assert_eq!(cloud.holder(&data)?, Some(SECOND));
        Ok(())
    })
}

#[test]
fn nothing_moves_while_most_nodes_look_lost_or_hetzner_fails() -> Result<()> {
    in_cloud(|cloud| {
        let (stage, controller) = start(cloud)?;
        let (api, data) = (&stage.api, claim(&stage, &controller, "data")?);
        let pod = stage.deploy("data", "first", |_| {})?;
        cloud.forget_requests()?;

        set_status(cloud, FIRST, "off")?;
        stage.set_ready("far", false)?;
        stage.set_ready("first", false)?;
        assert!(api.wait_for_event("first", "FailoverMostNodesLost")?.contains("of 3 nodes"));
        stage.expect_untouched("data", &pod, "first")?;
        assert_eq!(cloud.requests()?.len(), 0);

        cloud.inject(LOOK, json!({ "status": 423, "code": "maintenance", "times": -1 }))?;
        stage.set_ready("far", true)?;
        assert!(api.wait_for_event("first", "FailoverFailed")?.contains("maintenance"));
        stage.expect_untouched("data", &pod, "first")?;
        assert_eq!(cloud.holder(&data)?, Some(FIRST));

        // With no Node to report the unmount through, it is the attachment that goes.
        let attachment = api.list("volumeattachments")?[0]["metadata"]["name"].as_str().map(str::to_owned);
        api.kubectl(&["delete", "node/first", "csinode/first"])?;
        cloud.destroy(FIRST)?;
        cloud.heal()?;
        api.wait_until_gone(&format!("pod/{pod}"))?;
        api.wait_until_gone(&format!("volumeattachment/{}", attachment.context("nothing is attached")?))
    })
}

#[test]
fn failover_is_refused_where_it_could_not_work() -> Result<()> {
    sandbox(|sandbox| {
        let (status, log) = sandbox.driver().flags(["--failover=true"]).run_to_exit()?;
        assert!(!status.success() && log.contains("--failover needs --kubernetes"), "{log}");

        let kubeconfig = sandbox.path("kubeconfig");
        let cluster = json!({ "name": "a", "cluster": { "server": format!("http://{}", sandbox.free_address()) } });
        let context = json!({ "name": "a", "context": { "cluster": "a" } });
        fs::write(
            &kubeconfig,
            json!({ "clusters": [cluster], "contexts": [context], "current-context": "a" }).to_string(),
        )?;
        let flags = ["--failover=true", "--kubernetes", "--mode=controller", "--backend=shared"];
        let (status, log) = sandbox.driver().env("KUBECONFIG", kubeconfig).flags(flags).run_to_exit()?;
        assert!(!status.success() && log.contains("the shared backend cannot prove"), "{log}");
        Ok(())
    })
}

test_each_kind!(a_node_that_returns_drops_its_stale_mount_and_writes_nothing: Ext4, Xfs, Block);
fn a_node_that_returns_drops_its_stale_mount_and_writes_nothing(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let cloud = Cloud::start(sandbox)?;
    let (lost, other) = (cloud.driver(FIRST)?, cloud.driver(SECOND)?);
    let volume = lost.create_with(wish("data", kind))?;
    let stale = lost.bring_up(&volume)?;
    write_payload(&stale, "old")?;
    let survivor = fs::File::open(&stale)?;

    other.detach(&volume, FIRST)?;
    let fresh = other.bring_up(&volume)?;
    expect_payload(&fresh, "old")?;
    write_payload(&fresh, "new")?;

    assert!(write_payload(&stale, "stale").is_err());
    drop(survivor);
    lost.take_down(&volume)?;
    assert_eq!(cloud.holder(&volume)?, Some(SECOND));
    other.take_down(&volume)?;
    expect_payload(&lost.bring_up(&volume)?, "new")
}
