//! VolumeSnapshots, with the upstream definitions and snapshot-controller.

use std::path::PathBuf;
use std::{env, fs};

use serde_json::{Value, json};

use super::cluster::{Cluster, DRIVER, bind};
use crate::harness::*;

const BEING_CREATED: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-created";

/// The definitions are installed beside the folder that holds `snapshot-controller`.
fn definitions() -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).map(|bin| bin.with_file_name("snapshot-crds")).find(|folder| folder.is_dir());
    found.context("the snapshot definitions are missing; run scripts/install-snapshot-tools, as scripts/test does")
}

pub fn install_snapshot_support(api: &mut ApiServer) -> Result<()> {
    api.apply_path(&definitions()?)?;
    api.kubectl(&["wait", "--for=condition=Established", "crd", "--all"])?;
    api.start_client("snapshot-controller", &[])
}

fn object(kind: &str, name: &str, mut fields: Value) -> Value {
    fields["apiVersion"] = "snapshot.storage.k8s.io/v1".into();
    fields["kind"] = kind.into();
    fields["metadata"] = json!({ "name": name });
    fields
}

fn add_class(api: &ApiServer, name: &str, policy: &str, parameters: Value) -> Result<()> {
    let fields = json!({ "driver": DRIVER, "deletionPolicy": policy, "parameters": parameters });
    api.apply(object("VolumeSnapshotClass", name, fields))
}

/// Snapshots the claim `data` with the class of the same name as the snapshot.
fn take(api: &ApiServer, name: &str) -> Result<()> {
    let spec = json!({ "volumeSnapshotClassName": name, "source": { "persistentVolumeClaimName": "data" } });
    api.apply(object("VolumeSnapshot", name, json!({ "spec": spec })))
}

fn import(api: &ApiServer, name: &str, handle: &str) -> Result<()> {
    let spec = json!({
        "driver": DRIVER, "deletionPolicy": "Delete", "source": { "snapshotHandle": handle },
        "volumeSnapshotRef": { "namespace": "default", "name": name },
    });
    api.apply(object("VolumeSnapshotContent", name, json!({ "spec": spec })))?;
    api.apply(object("VolumeSnapshot", name, json!({ "spec": { "source": { "volumeSnapshotContentName": name } } })))
}

/// Has a new claim provisioned from the snapshot.
fn restore(api: &ApiServer, snapshot: &str) -> Result<Volume> {
    api.apply(json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": { "name": "node-a", "labels": { "stowage.csi/node": "node-a" } },
    }))?;
    api.apply(json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": { "name": "node-a" },
        "spec": { "drivers": [{ "name": DRIVER, "nodeID": "node-a", "topologyKeys": ["stowage.csi/node"] }] },
    }))?;
    api.apply(json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": { "name": "images" },
        "provisioner": DRIVER, "parameters": { "type": "image" },
    }))?;
    api.apply(json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim",
        "metadata": { "name": "restored", "annotations": { "volume.kubernetes.io/storage-provisioner": DRIVER } },
        "spec": {
            "accessModes": ["ReadWriteOnce"], "storageClassName": "images",
            "resources": { "requests": { "storage": "48Mi" } },
            "dataSource": { "apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": snapshot },
        },
    }))?;
    let claim = api.get("pvc/restored")?;
    let name = format!("pv/pvc-{}", claim["metadata"]["uid"].as_str().context("no uid")?);
    let volume = api.wait_for(&name, "exists", |_| true)?;
    Ok(Volume::with_id(volume["spec"]["csi"]["volumeHandle"].as_str().context("no handle")?, Kind::Ext4))
}

fn content_of(snapshot: &Value) -> String {
    format!("vsc/{}", snapshot["status"]["boundVolumeSnapshotContentName"].as_str().unwrap_or_default())
}

/// Returns the name of the snapshot's content.
fn wait_until_ready(api: &ApiServer, snapshot: &str) -> Result<String> {
    Ok(content_of(&api.wait_for(snapshot, "is ready", |found| found["status"]["readyToUse"] == true)?))
}

fn wait_for_error(api: &ApiServer, object: &str, fragment: &str) -> Result<Value> {
    api.wait_for(object, &format!("shows an error about {fragment}"), |found| {
        found["status"]["error"]["message"].as_str().is_some_and(|message| message.contains(fragment))
    })
}

#[test]
fn snapshots_work_as_soon_as_their_definitions_are_installed() -> Result<()> {
    sandbox(|sandbox| {
        let Cluster { mut api, node, controller } = Cluster::start(sandbox)?;
        let (volume, target) = node.mounted("ledger", Kind::Ext4)?;
        bind(&api, "data", &volume)?;

        // Without the definitions the other jobs run.
        api.patch("pvc/data", json!({ "spec": { "resources": { "requests": { "storage": "48Mi" } } } }))?;
        api.wait_for_event("data", "FileSystemResizeRequired")?;
        install_snapshot_support(&mut api)?;

        // A snapshot holds the data of its moment, and goes when it is deleted.
        add_class(&api, "plain", "Delete", json!({}))?;
        take(&api, "plain")?;
        let content = wait_until_ready(&api, "vs/plain")?;
        write_payload(&target, "later")?;
        let [stored] = &node.list_snapshots()?[..] else { bail!("there should be one snapshot") };
        let found = api.get(&content)?;
        assert_eq!(found["status"]["snapshotHandle"], stored.snapshot_id);
        assert_eq!(found["status"]["restoreSize"], 48 * MIB);
        let nanoseconds = stored.creation_time.map(|time| time.seconds * 1_000_000_000 + i64::from(time.nanos));
        assert_eq!(found["status"]["creationTime"].as_i64(), nanoseconds);
        expect_payload(&node.mount(&restore(&api, "plain")?)?, "ledger")?;
        // No binder runs here, and the snapshot-controller keeps the source of a claim that is still pending.
        api.delete("pvc/restored")?;
        api.delete("vs/plain")?;
        api.wait_until_gone(&content)?;
        assert_eq!(node.list_snapshots()?, []);

        // A refusal reaches the user, and does not stand in the way of deletion.
        add_class(&api, "misspelt", "Delete", json!({ "colour": "blue" }))?;
        take(&api, "misspelt")?;
        let content = content_of(&wait_for_error(&api, "vs/misspelt", "colour")?);
        assert!(api.wait_for_event(content.trim_start_matches("vsc/"), "SnapshotCreationFailed")?.contains("colour"));
        api.delete("vs/misspelt")?;
        api.wait_until_gone(&content)?;

        // A missing secret holds a snapshot up only until it exists. A retained snapshot outlives its objects.
        let secret = json!({
            "csi.storage.k8s.io/snapshotter-secret-name": "late",
            "csi.storage.k8s.io/snapshotter-secret-namespace": "default",
        });
        add_class(&api, "kept", "Retain", secret)?;
        take(&api, "kept")?;
        wait_for_error(&api, "vs/kept", "late")?;
        api.kubectl(&["create", "role", "secrets", "--verb=get", "--resource=secrets"])?;
        api.kubectl(&["create", "rolebinding", "secrets", "--role=secrets", "--group=system:serviceaccounts"])?;
        api.kubectl(&["create", "secret", "generic", "late", "--from-literal=key=hush-hush"])?;
        let content = wait_until_ready(&api, "vs/kept")?;
        let found =
            api.wait_for(&content, "is settled", |found| found["metadata"]["annotations"][BEING_CREATED].is_null())?;
        assert_eq!(found["status"]["error"], Value::Null);
        api.delete("vs/kept")?;
        api.wait_until_gone("vs/kept")?;
        api.delete(&content)?;
        api.wait_until_gone(&content)?;
        let [kept] = &node.list_snapshots()?[..] else { bail!("the retained snapshot should be the only one") };
        assert!(!controller.log()?.contains("hush-hush"));

        // It can be imported by its handle.
        import(&api, "imported", &kept.snapshot_id)?;
        wait_until_ready(&api, "vs/imported")?;
        assert_eq!(api.get("vs/imported")?["status"]["restoreSize"], "48Mi");
        api.delete("vs/imported")?;
        api.wait_until_gone("vsc/imported")?;
        assert_eq!(node.list_snapshots()?, []);

        import(&api, "vanished", &kept.snapshot_id)?;
        assert_eq!(wait_for_error(&api, "vsc/vanished", &kept.snapshot_id)?["status"]["readyToUse"], false);
        Ok(())
    })
}

#[test]
fn a_snapshot_deleted_while_its_outcome_is_unknown_is_not_leaked() -> Result<()> {
    sandbox(|sandbox| {
        let Cluster { mut api, mut node, mut controller } = Cluster::start(sandbox)?;
        let volume = node.create("data", Kind::Directory)?;
        bind(&api, "data", &volume)?;
        install_snapshot_support(&mut api)?;
        add_class(&api, "unsure", "Delete", json!({}))?;

        node.kill()?;
        take(&api, "unsure")?;
        let snapshot = wait_for_error(&api, "vs/unsure", "node-a")?;
        let content = content_of(&snapshot);
        assert_eq!(api.get(&content)?["metadata"]["annotations"][BEING_CREATED], "yes");
        controller.terminate()?;

        // As if the call had arrived, and only its answer had been lost.
        node.restart()?;
        node.snapshot(&format!("snapshot-{}", snapshot["metadata"]["uid"].as_str().context("no uid")?), &volume)?;
        api.delete("vs/unsure")?;
        api.wait_for("vs/unsure", "is being deleted", |found| found["metadata"]["deletionTimestamp"].is_string())?;
        controller.restart()?;

        api.wait_until_gone(&content)?;
        assert_eq!(node.list_snapshots()?, []);
        Ok(())
    })
}

#[test]
fn a_snapshot_is_not_ready_while_its_pool_is_lost_and_is_never_taken_again() -> Result<()> {
    sandbox(|sandbox| {
        let Cluster { mut api, mut node, mut controller } = Cluster::start(sandbox)?;
        bind(&api, "data", &node.create("data", Kind::Directory)?)?;
        install_snapshot_support(&mut api)?;
        add_class(&api, "nightly", "Delete", json!({}))?;
        take(&api, "nightly")?;
        let content = wait_until_ready(&api, "vs/nightly")?;
        api.wait_for(&content, "is settled", |found| found["metadata"]["annotations"][BEING_CREATED].is_null())?;
        // The controller looks when it starts, and then once a minute.
        let mut look = |node: &mut Driver| -> Result<()> {
            node.restart()?;
            controller.terminate()?;
            controller.restart()
        };

        node.kill()?;
        fs::rename(node.pool(), sandbox.path("disk"))?;
        look(&mut node)?;
        assert_eq!(wait_for_error(&api, "vs/nightly", "start-afresh")?["status"]["readyToUse"], false);

        fs::rename(sandbox.path("disk"), node.pool())?;
        wait_until_ready(&api, "vs/nightly")?;

        node.kill()?;
        fs::remove_dir_all(node.pool())?;
        fs::write(sandbox.folder("node-a/pool")?.join("start-afresh"), "")?;
        node.restart()?;
        node.create("data", Kind::Directory)?;
        look(&mut node)?;
        api.wait_for_event(content.trim_start_matches("vsc/"), "SnapshotContentCheckandUpdateFailed")?;
        assert_eq!(wait_for_error(&api, "vs/nightly", "there is no snapshot")?["status"]["readyToUse"], false);
        assert_eq!(node.list_snapshots()?, []);
        api.delete("vs/nightly")?;
        api.wait_until_gone(&content)
    })
}
