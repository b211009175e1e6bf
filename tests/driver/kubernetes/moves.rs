//! PersistentVolumes and pods that follow a local volume to another node.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::cluster::DRIVER;
use super::fleet::*;
use super::snapshots::install_snapshot_support;
use crate::commands::{Outcome, stowage};
use crate::harness::*;

const ROLE: &str = "clusterrole/stowage-controller";

fn command(fleet: &Fleet, line: &str) -> Command {
    stowage(&fleet.controller, line.split_whitespace())
}

/// A bound claim on `small`, whose directory holds a file.
fn filled(fleet: &Fleet, claim: &str, class: &str) -> Result<Value> {
    fleet.add_claim(claim, class, json!({}))?;
    fleet.select(claim, "small")?;
    fs::write(data_of(fleet, &fleet.small, claim)?.join("file"), claim)?;
    fleet.bound(claim)
}

/// A running pod on `small`. With no kubelet, it stays terminating once it is evicted.
fn add_pod(fleet: &Fleet, name: &str, claims: &[&str], is_owned: bool, mut spec: Value) -> Result<()> {
    let volume = |claim: &&str| json!({ "name": claim, "persistentVolumeClaim": { "claimName": claim } });
    spec["volumes"] = claims.iter().map(volume).collect();
    spec["containers"] = json!([{ "name": "main", "image": "none" }]);
    let uid = &fleet.api.get("namespace/default")?["metadata"]["uid"];
    let owner =
        json!({ "apiVersion": "v1", "kind": "Namespace", "name": "default", "uid": uid, "controller": is_owned });
    let metadata = json!({ "name": name, "labels": { "app": name }, "ownerReferences": [owner] });
    fleet.add("v1", "Pod", name, json!({ "metadata": metadata, "spec": spec }))?;
    fleet.node_of_pod(name)?;
    let ready = json!({ "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] });
    fleet.api.patch_status(&format!("pod/{name}"), ready)
}

fn is_evicted(fleet: &Fleet, pod: &str) -> Result<bool> {
    Ok(fleet.api.get(&format!("pod/{pod}"))?["metadata"]["deletionTimestamp"].is_string())
}

fn wait_until_held_by(fleet: &Fleet, words: &str) -> Result<()> {
    let moves = || Result::<_>::Ok(command(fleet, "volume list --no-measure").json()?["moves"].to_string());
    wait_until(&format!("the move waits for {words:?}"), || Ok(moves()?.contains(words))).context(moves()?)
}

/// The PersistentVolume must differ from `before` only in where its volume is.
fn expect_on(fleet: &Fleet, node: &Driver, claim: &str, before: &Value) -> Result<()> {
    let policy = &before["spec"]["persistentVolumeReclaimPolicy"];
    let is_back = |it: &Value| node_of(it) == node.node_id() && it["spec"]["persistentVolumeReclaimPolicy"] == *policy;
    let mut after = fleet.api.wait_for(&pv(before), "is on its node", is_back)?;
    assert_eq!(fs::read_to_string(data_of(fleet, node, claim)?.join("file"))?, claim);
    assert_eq!(fleet.api.get(&format!("pvc/{claim}"))?["metadata"]["annotations"][SELECTED_NODE], node.node_id());
    let handle = text(&after["spec"]["csi"]["volumeHandle"]);
    assert!(handle.ends_with(node.node_id()), "{handle}");
    after["spec"]["csi"]["volumeHandle"] = before["spec"]["csi"]["volumeHandle"].clone();
    after["spec"]["nodeAffinity"] = before["spec"]["nodeAffinity"].clone();
    assert_eq!(
        (&after["spec"], &after["metadata"]["annotations"]),
        (&before["spec"], &before["metadata"]["annotations"])
    );
    Ok(())
}

/// Stores the order that a controller would have stored for a clone of `source` on `small`.
fn leave_order(fleet: &Fleet, claim: &str, source: &Value) -> Result<()> {
    let uid = text(&fleet.api.get(&format!("pvc/{claim}"))?["metadata"]["uid"]);
    let (name, spec) = (format!("pvc-{uid}"), &source["spec"]);
    let (of, handle) = (&spec["claimRef"]["name"], &spec["csi"]["volumeHandle"]);
    let order = json!({
        "claim": { "namespace": "default", "name": claim, "uid": uid },
        "volume": { "metadata": { "name": name }, "spec": spec },
        "parameters": {},
        "source": { "kind": "PersistentVolumeClaim", "namespace": "default", "name": of, "handle": handle },
        "requisite": [{ NODE_KEY: "small" }],
    });
    fleet.add("v1", "ConfigMap", &name, json!({ "data": { "order.json": order.to_string() } }))?;
    fleet.select(claim, "small")
}

#[test]
fn a_pod_s_volumes_move_together_where_it_can_run_and_when_it_may_be_evicted() -> Result<()> {
    sandbox(|sandbox| {
        let mut fleet = Fleet::start(sandbox)?;
        fleet.start_scheduler()?;
        fleet.add_waiting_class("local", json!({ "type": "directory" }))?;
        let (data, logs) = (filled(&fleet, "data", "local")?, filled(&fleet, "logs", "local")?);
        fleet.api.kubectl(&["label", "nodes", "--all", "disk=fast"])?;
        let rival = json!({ "labelSelector": { "matchLabels": { "app": "rival" } }, "topologyKey": NODE_KEY });
        let affinity = json!({ "podAntiAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": [rival] } });
        add_pod(
            &fleet,
            "db",
            &["data", "logs"],
            true,
            json!({ "nodeSelector": { "disk": "fast" }, "affinity": affinity }),
        )?;
        let move_it = |flags| command(&fleet, &format!("volume move default/data --to large {flags}"));

        for (obstruct, clear) in [
            ("label node large disk-", "label node large disk=fast"),
            ("taint node large gpu=yes:NoSchedule", "taint node large gpu-"),
            ("cordon large", "uncordon large"),
            (
                r#"run rival --image=none --labels=app=rival --overrides={"spec":{"nodeName":"large"}}"#,
                "delete pod rival --force",
            ),
        ] {
            fleet.api.kubectl(&obstruct.split(' ').collect::<Vec<_>>())?;
            move_it("").assert_exits(4, "pod default/db could not run on node large");
            fleet.api.kubectl(&clear.split(' ').collect::<Vec<_>>())?;
        }
        let rights = fleet.forbid(ROLE, "persistentvolumes", "delete")?;
        move_it("").assert_exits(4, "the right to delete persistentvolumes");
        fleet.api.patch(ROLE, rights)?;
        wait_until("the right is back", || Ok(move_it("--dry-run").text().is_ok()))?;

        let sound = data_of(&fleet, &fleet.small, "logs")?;
        let aside = sound.with_extension("aside");
        fs::rename(&sound, &aside)?;
        move_it("").assert_exits(4, "a volume that is used with it cannot move");
        fs::rename(aside, sound)?;

        // With no disruption controller, a budget allows nothing.
        fleet.api.kubectl(&["create", "pdb", "keep-db", "--selector=app=db", "--min-available=1"])?;
        move_it("--no-wait").text()?;
        wait_until_held_by(&fleet, "keep-db")?;
        assert!(!is_evicted(&fleet, "db")?);
        assert_eq!(fleet.api.get(&pv(&data))?["metadata"]["uid"], data["metadata"]["uid"]);
        // The pod can come back meanwhile, as after a reboot.
        let volume = Volume::with_id(&text(&data["spec"]["csi"]["volumeHandle"]), Kind::Directory);
        fleet.small.mount(&volume)?;
        fleet.small.unmount(&volume)?;

        fleet.api.delete("pdb/keep-db")?;
        expect_on(&fleet, &fleet.large, "data", &data)?;
        expect_on(&fleet, &fleet.large, "logs", &logs)?;
        assert!(is_evicted(&fleet, "db")?);
        wait_until("the old copies are gone", || Ok(fleet.volume_counts()? == [0, 2]))?;
        fleet.wait_until_no_order_is_left()?;

        add_pod(&fleet, "bare", &["data"], false, json!({}))?;
        command(&fleet, "volume move default/data --to small --no-wait").text()?;
        wait_until_held_by(&fleet, "nothing would start pod default/bare again")?;
        assert!(!is_evicted(&fleet, "bare")?);
        fleet.api.kubectl(&["delete", "pod/bare", "--force"])?;
        expect_on(&fleet, &fleet.small, "data", &data)
    })
}

#[test]
fn a_move_that_is_cut_short_puts_the_volume_back_or_is_finished_by_the_next_controller() -> Result<()> {
    sandbox(|sandbox| {
        let mut fleet = Fleet::start(sandbox)?;
        install_snapshot_support(&mut fleet.api)?;
        fleet.add_waiting_class("local", json!({ "type": "directory" }))?;
        let (data, doomed) = (filled(&fleet, "data", "local")?, filled(&fleet, "doomed", "local")?);
        // A mount keeps a move at the point where its PersistentVolume is parked.
        let hold = |fleet: &Fleet, claim: &str, object: &Value| {
            let volume = Volume::with_id(&text(&object["spec"]["csi"]["volumeHandle"]), Kind::Directory);
            fleet.small.mount(&volume)?;
            command(fleet, &format!("volume move default/{claim} --to large --no-wait")).text()?;
            fleet.api.wait_until_gone(&pv(object)).map(|()| volume)
        };

        let volume = hold(&fleet, "data", &data)?;
        assert_eq!(command(&fleet, "adopt").json()?["items"], json!([]));
        command(&fleet, "volume move default/data --cancel").text()?;
        expect_on(&fleet, &fleet.small, "data", &data)?;
        fleet.small.unmount(&volume)?;

        // A claim that is made again meanwhile is another claim, and does not wait for the old one's volume.
        let volume = hold(&fleet, "doomed", &doomed)?;
        fleet.api.kubectl(&["delete", "pvc/doomed"])?;
        let successor = filled(&fleet, "doomed", "local")?;
        fleet.small.unmount(&volume)?;
        fleet.wait_until_no_order_is_left()?;
        fleet.api.wait_until_gone(&pv(&doomed))?;
        wait_until("its volume is gone from both nodes", || Ok(fleet.volume_counts()? == [2, 0]))?;
        expect_on(&fleet, &fleet.small, "doomed", &successor)?;

        // Each right that is missing stops the rebinding at another step, and the controller is killed at the last.
        let volume = hold(&fleet, "data", &data)?;
        let rights = fleet.forbid(ROLE, "persistentvolumes", "create")?;
        fleet.small.unmount(&volume)?;
        wait_until_held_by(&fleet, "cannot create resource")?;
        assert_eq!(fleet.volume_counts()?, [2, 1]);
        let mut without_patch = rights.clone();
        without_patch["rules"][0]["verbs"] = json!(["get", "list", "watch", "create", "delete"]);
        fleet.api.patch(ROLE, without_patch)?;
        wait_until_held_by(&fleet, "cannot patch resource")?;
        assert_eq!(fleet.api.get(&pv(&data))?["spec"]["persistentVolumeReclaimPolicy"], "Retain");
        fleet.controller.kill()?;
        // A clone that was ordered before the move still names the old id.
        fleet.add_claim(
            "clone",
            "local",
            json!({ "dataSource": { "kind": "PersistentVolumeClaim", "name": "data" } }),
        )?;
        leave_order(&fleet, "clone", &data)?;
        fleet.api.patch(ROLE, rights)?;
        fleet.controller.restart()?;

        expect_on(&fleet, &fleet.large, "data", &data)?;
        assert_eq!(fs::read_to_string(data_of(&fleet, &fleet.small, "clone")?.join("file"))?, "data");
        wait_until("the old copy is gone", || Ok(fleet.volume_counts()? == [2, 1]))?;

        // So does the content of a snapshot that was asked for then.
        let version = "snapshot.storage.k8s.io/v1";
        fleet.add(version, "VolumeSnapshotClass", "local", json!({ "driver": DRIVER, "deletionPolicy": "Delete" }))?;
        let spec = json!({
            "driver": DRIVER, "deletionPolicy": "Delete", "volumeSnapshotClassName": "local",
            "source": { "volumeHandle": volume.id },
            "volumeSnapshotRef": { "namespace": "default", "name": "late", "uid": "1" },
        });
        fleet.add(version, "VolumeSnapshotContent", "late", json!({ "spec": spec }))?;
        wait_until("the snapshot is taken", || Ok(fleet.large.pool_entries("snapshots")?.len() == 1))?;
        fleet.wait_until_no_order_is_left()
    })
}

#[test]
fn a_cordon_moves_only_the_volumes_whose_class_asks_for_it_and_whose_pod_has_left() -> Result<()> {
    sandbox(|sandbox| {
        let mut fleet = Fleet::start(sandbox)?;
        fleet.start_scheduler()?;
        fleet.add_waiting_class("roaming", json!({ "type": "directory", "moveOnDrain": "true" }))?;
        fleet.add_waiting_class("local", json!({ "type": "directory" }))?;
        let [busy, drained] = [filled(&fleet, "busy", "roaming")?, filled(&fleet, "drained", "roaming")?];
        let settled = filled(&fleet, "settled", "local")?;
        add_pod(&fleet, "busy", &["busy"], true, json!({}))?;

        fleet.api.kubectl(&["cordon", "small"])?;
        fleet.add_pod("settled", "small", json!({ "persistentVolumeClaim": { "claimName": "settled" } }))?;

        assert_eq!(fleet.schedule("drained", "small")?, "large");
        expect_on(&fleet, &fleet.large, "drained", &drained)?;
        wait_until("no move is left", || Ok(command(&fleet, "volume list").json()?["moves"][0].is_null()))?;
        assert!(!is_evicted(&fleet, "busy")?);
        expect_on(&fleet, &fleet.small, "busy", &busy)?;
        expect_on(&fleet, &fleet.small, "settled", &settled)
    })
}
