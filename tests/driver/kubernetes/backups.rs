//! Claims that choose their backups, hear of them, and come back from them.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::cluster::DRIVER;
use super::fleet::*;
use super::snapshots::install_snapshot_support;
use crate::commands::{Outcome, stowage};
use crate::harness::*;

const SCHEDULE: &str = "stowage.csi/backup-schedule";

fn command(fleet: &Fleet, line: &str) -> Command {
    stowage(&fleet.controller, line.split_whitespace())
}

/// The claim of each backup.
fn backed_up(fleet: &Fleet) -> Result<Vec<String>> {
    let listed = command(fleet, "backup list").json()?;
    Ok(listed["items"].as_array().context("no items")?.iter().map(|backup| text(&backup["claim"])).collect())
}

fn annotate(fleet: &Fleet, claim: &str, schedule: &str) -> Result<()> {
    fleet.api.patch(&format!("pvc/{claim}"), json!({ "metadata": { "annotations": { SCHEDULE: schedule } } }))
}

/// A claim in the namespace `default` whose volume lies on `node`.
fn add_placed_claim(fleet: &Fleet, name: &str, class: &str, node: &str, fields: Value) -> Result<Value> {
    fleet.add_claim(name, class, fields)?;
    fleet.select(name, node)?;
    fleet.bound(name)
}

#[test]
fn claims_choose_their_backups_and_come_back_from_them_even_in_an_empty_cluster() -> Result<()> {
    sandbox(|sandbox| {
        let repository = Repository::with_cheap_key(sandbox)?;
        let mut fleet = Fleet::start_with(sandbox, Some(&repository))?;
        install_snapshot_support(&mut fleet.api)?;
        fleet.add_waiting_class("plain", json!({ "type": "directory" }))?;
        add_placed_claim(&fleet, "data", "plain", "small", json!({}))?;
        fs::write(data_of(&fleet, &fleet.small, "data")?.join("note"), "first")?;

        annotations_set_the_schedule_and_a_failure_is_an_event(&mut fleet, &repository)?;
        a_snapshot_of_the_backup_class_outlives_its_claim(&fleet)?;
        another_drivers_backup_is_deleted_only_by_force(sandbox, &fleet, &repository)?;
        a_node_that_still_looks_ready_is_recovered(sandbox, &mut fleet)?;

        let (claim, volume) = a_claim_of_another_namespace(&fleet)?;
        drop(fleet);
        // The new cluster's disks and its etcd are mounted over the old ones.
        ["small", "large", "controller"].iter().try_for_each(|name| fs::remove_dir_all(sandbox.path(name)))?;
        an_empty_cluster_gets_its_claims_back(&Fleet::start_with(sandbox, Some(&repository))?, &claim, &volume)
    })
}

fn annotations_set_the_schedule_and_a_failure_is_an_event(fleet: &mut Fleet, repository: &Repository) -> Result<()> {
    fleet.add_waiting_class("often", json!({ "type": "directory", "backupSchedule": "1s" }))?;
    fleet.controller.terminate()?;
    fleet.add_claim("opted-out", "often", json!({}))?;
    annotate(fleet, "opted-out", "off")?;
    fleet.select("opted-out", "large")?;
    annotate(fleet, "data", "2s")?;
    let template = json!({ "volumeClaimTemplate": { "spec": claim_spec("plain", json!({})) } });
    fleet.add_pod("scratch", "large", json!({ "ephemeral": template }))?;
    fleet.api.wait_for("pvc/scratch-data", "exists", |_| true)?;
    fleet.select("scratch-data", "large")?;
    fleet.controller = fleet.controller.settings().env("STOWAGE_BACKUP_SCHEDULE", "1s").start()?;
    fleet.bound("opted-out")?;
    fleet.bound("scratch-data")?;

    assert!(fleet.api.wait_for_event("data", "BackedUp")?.starts_with("Stored backup"));
    wait_until("it has had three backups", || {
        Ok(fleet.api.list("events")?.iter().any(|it| it["reason"] == "BackedUp" && it["count"].as_u64() >= Some(3)))
    })?;
    let claims = backed_up(fleet)?;
    assert!(claims.len() >= 3 && claims.iter().all(|claim| claim == "default/data"), "{claims:?}");

    fs::write(&repository.password_file, "another password")?;
    let failure = fleet.api.wait_for_event("data", "BackupFailed")?;
    assert!(failure.contains("password") && !failure.contains("another password"), "{failure}");
    fs::write(&repository.password_file, Repository::PASSWORD)?;

    annotate(fleet, "data", "off")?;
    annotate(fleet, "opted-out", "sometimes")?;
    let complaint = fleet.api.wait_for_event("opted-out", "BackupFailed")?;
    assert!(complaint.contains("its backup schedule cannot be read"), "{complaint}");
    fleet.api.kubectl(&["delete", "pod/scratch", "pvc/opted-out"])?;
    wait_until("their volumes are gone", || Ok(fleet.volume_counts()? == [1, 0]))?;
    fleet.controller.terminate()?;
    fleet.controller = fleet.controller.settings().env("STOWAGE_BACKUP_SCHEDULE", "off").start()?;
    command(fleet, "backup delete --volume default/opted-out --yes").text().map(drop)
}

fn another_drivers_backup_is_deleted_only_by_force(sandbox: &Sandbox, fleet: &Fleet, to: &Repository) -> Result<()> {
    let other = to.on(sandbox.node("other")).flags(["--driver-name", "other.test"]).start()?;
    stowage(&other, "volume create theirs --type directory".split(' ')).text()?;
    let id = text(&stowage(&other, ["backup", "create", "theirs"]).json()?["id"]);

    command(fleet, &format!("backup delete {id} --yes")).assert_exits(4, "of the driver other.test");
    command(fleet, &format!("backup delete {id} --yes --force")).text().map(drop)
}

fn a_snapshot_of_the_backup_class_outlives_its_claim(fleet: &Fleet) -> Result<()> {
    let group = "snapshot.storage.k8s.io/v1";
    let class = json!({ "driver": DRIVER, "deletionPolicy": "Delete", "parameters": { "backup": "true" } });
    fleet.add(group, "VolumeSnapshotClass", "backup", class)?;
    let before = backed_up(fleet)?.len();
    let spec = json!({ "volumeSnapshotClassName": "backup", "source": { "persistentVolumeClaimName": "data" } });
    fleet.add(group, "VolumeSnapshot", "kept", json!({ "spec": spec }))?;
    fleet.api.wait_for("volumesnapshot/kept", "is ready", |it| it["status"]["readyToUse"] == true)?;
    assert_eq!(fleet.small.pool_entries("snapshots")?, [""; 0]);

    fleet.api.delete("pvc/data")?;
    wait_until("its volume is gone", || Ok(fleet.volume_counts()? == [0, 0]))?;
    assert_eq!(backed_up(fleet)?.len(), before + 1);

    let source = json!({ "apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "kept" });
    add_placed_claim(fleet, "copy", "plain", "small", json!({ "dataSource": source }))?;
    assert_eq!(fs::read_to_string(data_of(fleet, &fleet.small, "copy")?.join("note"))?, "first");
    fleet.api.kubectl(&["delete", "volumesnapshot/kept"])?;
    wait_until("its backup is gone", || Ok(backed_up(fleet)?.len() == before))?;
    command(fleet, "backup delete --volume default/data --yes").text().map(drop)
}

/// No kubelet confirms the pod's end, as on a dead node, and a budget forbids its eviction.
fn a_node_that_still_looks_ready_is_recovered(sandbox: &Sandbox, fleet: &mut Fleet) -> Result<()> {
    fleet.add_pod("user", "small", json!({ "persistentVolumeClaim": { "claimName": "copy" } }))?;
    let binding = sandbox.path("binding.json");
    let target = json!({ "kind": "Node", "name": "small" });
    fs::write(&binding, json!({ "metadata": { "name": "user" }, "target": target }).to_string())?;
    let path = "--raw=/api/v1/namespaces/default/pods/user/binding";
    fleet.api.kubectl(&["create", path, "--filename", &binding.to_string_lossy()])?;
    fleet.api.patch_status("pod/user", json!({ "phase": "Running" }))?;
    fleet.add("policy/v1", "PodDisruptionBudget", "all", json!({ "spec": { "minAvailable": 1, "selector": {} } }))?;
    command(fleet, "backup create default/copy").text()?;
    let old = fleet.bound("copy")?;
    fleet.small.kill()?;

    command(fleet, "node recover small --yes").text()?;

    let new = fleet.bound("copy")?;
    assert_eq!((pv(&new), node_of(&new)), (pv(&old), "large".into()));
    assert_eq!(new["spec"]["persistentVolumeReclaimPolicy"], "Delete");
    assert_eq!(fs::read_to_string(data_of(fleet, &fleet.large, "copy")?.join("note"))?, "first");
    assert_eq!(fleet.api.find("pod/user")?, None);
    Ok(())
}

fn claim_in_shop(fleet: &Fleet) -> Result<(Value, Value)> {
    let get = || Result::<Value>::Ok(fleet.api.kubectl(&["get", "pvc/orders", "-n=shop", "--output=json"])?.parse()?);
    wait_until("shop/orders is bound", || Ok(get()?["status"]["phase"] == "Bound"))?;
    let claim = get()?;
    let volume = fleet.api.get(&format!("pv/{}", text(&claim["spec"]["volumeName"])))?;
    Ok((claim, volume))
}

fn a_claim_of_another_namespace(fleet: &Fleet) -> Result<(Value, Value)> {
    fleet.add("v1", "Namespace", "shop", json!({}))?;
    let (parameters, mode) = (json!({ "preallocate": "false" }), "WaitForFirstConsumer");
    fleet
        .add_class("kept", json!({ "reclaimPolicy": "Retain", "volumeBindingMode": mode, "parameters": parameters }))?;
    let owner = json!({ "apiVersion": "example.test/v1", "kind": "Database", "name": "orders", "uid": "1" });
    let metadata = json!({
        "name": "orders", "namespace": "shop", "labels": { "app": "shop" }, "ownerReferences": [owner],
        "annotations": { SELECTED_NODE: "large", SCHEDULE: "off" },
    });
    let spec = claim_spec("kept", json!({ "accessModes": ["ReadWriteOncePod"], "volumeMode": "Block" }));
    fleet.add("v1", "PersistentVolumeClaim", "orders", json!({ "metadata": metadata, "spec": spec }))?;
    let objects = claim_in_shop(fleet)?;
    command(fleet, "backup create shop/orders").text()?;
    Ok(objects)
}

fn an_empty_cluster_gets_its_claims_back(fleet: &Fleet, old_claim: &Value, old_volume: &Value) -> Result<()> {
    assert_eq!((fleet.api.list("pv,pvc,storageclasses")?.len(), fleet.volume_counts()?), (0, [0, 0]));
    // A deployment tool has been quicker with this one.
    fleet.add_claim("copy", "plain", json!({}))?;

    command(fleet, "node recover --all --yes --to large").text()?;

    assert_eq!(fs::read_to_string(data_of(fleet, &fleet.large, "copy")?.join("note"))?, "first");
    let (claim, volume) = claim_in_shop(fleet)?;
    assert_eq!(claim["spec"], old_claim["spec"]);
    assert_eq!(claim["metadata"]["labels"], json!({ "app": "shop" }));
    assert_eq!(claim["metadata"]["annotations"][SCHEDULE], "off");
    assert_eq!(claim["metadata"]["ownerReferences"], Value::Null);
    for field in ["csi", "accessModes", "capacity", "volumeMode", "storageClassName", "persistentVolumeReclaimPolicy"] {
        assert_eq!(volume["spec"][field], old_volume["spec"][field], "{field}");
    }
    command(fleet, "node recover --all --yes").assert_exits(3, "no volume is missing");
    fleet.api.delete("pvc/copy")?;
    wait_until("the reclaim policy has applied", || Ok(fleet.volume_counts()? == [0, 1]))
}
