//! Volumes that wait for their pods, with the real scheduler.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};

use super::cluster::DRIVER;
use super::fleet::*;
use super::snapshots::install_snapshot_support;
use crate::harness::*;

const SNAPSHOTS: &str = "snapshot.storage.k8s.io";

/// Waits until the published capacities, by node, meet `condition`.
fn wait_for_capacities(fleet: &Fleet, what: &str, condition: impl Fn(Vec<(&str, &str)>) -> bool) -> Result<()> {
    let mut seen = BTreeMap::new();
    let waited = wait_until(what, || {
        let figure = |one: &Value| (text(&one["nodeTopology"]["matchLabels"][NODE_KEY]), text(&one["capacity"]));
        let all = fleet.api.list("csistoragecapacities")?;
        seen = all.iter().map(figure).collect();
        Ok(all.len() == seen.len() && condition(seen.iter().map(|(node, size)| (&**node, &**size)).collect()))
    });
    waited.with_context(|| format!("last saw {seen:?}"))
}

/// Within 1 MiB, as the pool's own records take a little room.
fn is_about(size: &str, mebibytes: i64) -> bool {
    let in_unit = |unit, bytes| Some(size.strip_suffix(unit)?.parse::<i64>().ok()? * bytes);
    in_unit("Mi", MIB).or(in_unit("Ki", 1024)).is_some_and(|bytes| (bytes - mebibytes * MIB).abs() < MIB)
}

#[test]
fn a_clone_or_a_restore_is_made_on_the_node_of_its_pod() -> Result<()> {
    sandbox(|sandbox| {
        let mut fleet = Fleet::start(sandbox)?;
        install_snapshot_support(&mut fleet.api)?;
        fleet.start_scheduler()?;
        fleet.add_waiting_class("local", json!({ "type": "directory" }))?;
        fleet.add_claim("original", "local", json!({}))?;
        assert_eq!(fleet.schedule("original", "small")?, "small");
        fs::write(data_of(&fleet, &fleet.small, "original")?.join("file"), "copied")?;

        let version = format!("{SNAPSHOTS}/v1");
        fleet.add(&version, "VolumeSnapshotClass", "local", json!({ "driver": DRIVER, "deletionPolicy": "Delete" }))?;
        let spec = json!({ "volumeSnapshotClassName": "local", "source": { "persistentVolumeClaimName": "original" } });
        fleet.add(&version, "VolumeSnapshot", "backup", json!({ "spec": spec }))?;
        fleet.api.wait_for("volumesnapshot/backup", "is ready", |one| one["status"]["readyToUse"] == true)?;

        let original = json!({ "kind": "PersistentVolumeClaim", "name": "original" });
        let backup = json!({ "apiGroup": SNAPSHOTS, "kind": "VolumeSnapshot", "name": "backup" });
        for (copy, source) in [("clone", &original), ("restored", &backup)] {
            fleet.add_claim(copy, "local", json!({ "dataSource": source }))?;
            assert_eq!(fleet.schedule(copy, "large")?, "large");
            assert_eq!(fs::read_to_string(data_of(&fleet, &fleet.large, copy)?.join("file"))?, "copied");
        }
        assert_eq!(fleet.volume_counts()?, [1, 2]);

        // A copy that does not fit on the chosen node is made on no other, as the pod may have claims there already.
        fleet.add_waiting_class("solid", json!({ "type": "image" }))?;
        fleet.add_claim("wide", "solid", sized("300Mi"))?;
        fleet.select("wide", "large")?;
        let wide = Volume::with_id(&text(&fleet.bound("wide")?["spec"]["csi"]["volumeHandle"]), Kind::Ext4);
        write_payload(&fleet.large.mount(&wide)?, "wide")?;
        let mut fields = sized("128Mi");
        fields["dataSource"] = json!({ "kind": "PersistentVolumeClaim", "name": "clone" });
        fleet.add_claim("bulky", "solid", fields)?;
        fleet.select("bulky", "small")?;
        fleet.wait_until_sent_back("bulky")?;
        fleet.expect_failure("bulky", "ResourceExhausted")?;
        assert_eq!(fleet.volume_counts()?, [1, 3]);

        // No node has room for the whole size of this copy, so the scheduler alone would never choose one.
        let spec = json!({ "attachRequired": false, "storageCapacity": true });
        fleet.add("storage.k8s.io/v1", "CSIDriver", DRIVER, json!({ "spec": spec }))?;
        let mut fields = sized("300Mi");
        fields["dataSource"] = json!({ "kind": "PersistentVolumeClaim", "name": "wide" });
        fields["accessModes"] = json!(["ReadOnlyMany"]);
        wait_until("capacities are published", || Ok(fleet.api.list("csistoragecapacities")?.len() == 4))?;
        fleet.add_claim("reader", "solid", fields)?;
        assert_eq!(fleet.schedule("reader", "small")?, "small");
        let reader = Volume::with_id(&text(&fleet.bound("reader")?["spec"]["csi"]["volumeHandle"]), Kind::Ext4);
        assert!(reader.id.ends_with("@large"), "{}", reader.id);
        expect_payload(&fleet.large.mount(&reader.mode(Mode::MultiNodeReaderOnly))?, "wide")?;

        let mut too_small = sized("1Mi");
        too_small["dataSource"] = backup;
        let as_block = json!({ "dataSource": original, "volumeMode": "Block" });
        for (name, fields, words) in [("tiny", too_small, "at least 16Mi"), ("raw", as_block, "volumeMode")] {
            fleet.add_claim(name, "local", fields)?;
            fleet.select(name, "small")?;
            fleet.expect_failure(name, words)?;
        }
        // The snapshot-controller keeps a snapshot for as long as a pending claim names it.
        fleet.api.delete("pvc/tiny")?;
        fleet.api.delete("volumesnapshot/backup")?;
        fleet.api.wait_until_gone("volumesnapshot/backup")
    })
}

#[test]
fn a_source_outlives_its_deletion_until_its_last_clone_is_made() -> Result<()> {
    sandbox(|sandbox| {
        let mut fleet = Fleet::start(sandbox)?;
        fleet.add_waiting_class("local", json!({ "type": "directory" }))?;
        fleet.add_claim("original", "local", json!({}))?;
        fleet.select("original", "small")?;
        fs::write(data_of(&fleet, &fleet.small, "original")?.join("file"), "copied")?;

        fleet.small.kill()?;
        let source = json!({ "dataSource": { "kind": "PersistentVolumeClaim", "name": "original" } });
        for clone in ["first", "second"] {
            fleet.add_claim(clone, "local", source.clone())?;
            fleet.select(clone, "small")?;
            fleet.expect_failure(clone, "Unavailable")?;
        }
        fleet.api.delete("pvc/original")?;
        let finalizers = fleet.api.get("pvc/original")?["metadata"]["finalizers"].take();
        assert_eq!(finalizers, json!(["provisioner.storage.kubernetes.io/cloning-protection"]));

        fleet.small.restart()?;
        for clone in ["first", "second"] {
            assert_eq!(fs::read_to_string(data_of(&fleet, &fleet.small, clone)?.join("file"))?, "copied");
        }
        fleet.api.wait_until_gone("pvc/original")?;
        wait_until("only the clones are left", || Ok(fleet.volume_counts()? == [2, 0]))
    })
}

#[test]
fn published_capacity_steers_the_scheduler_and_follows_volumes_nodes_and_classes() -> Result<()> {
    sandbox(|sandbox| {
        let mut fleet = Fleet::start(sandbox)?;
        fleet.start_scheduler()?;
        let spec = json!({ "attachRequired": false, "storageCapacity": true });
        fleet.add("storage.k8s.io/v1", "CSIDriver", DRIVER, json!({ "spec": spec }))?;
        fleet.add_class("immediate", json!({}))?;
        fleet.add_waiting_class("solid", json!({}))?;
        let has_free = |large: i64| {
            wait_for_capacities(
                &fleet,
                &format!("large has {large} MiB"),
                |all| matches!(all[..], [("large", one), ("small", other)] if is_about(one, large) && is_about(other, 63)),
            )
        };
        // A hundredth of each pool is headroom, and another its own reserve.
        has_free(512 - 10)?;

        let template = json!({ "spec": claim_spec("solid", sized("128Mi")) });
        fleet.add_pod("job", "small", json!({ "ephemeral": { "volumeClaimTemplate": template } }))?;
        assert_eq!(fleet.node_of_pod("job")?, "large");
        has_free(384 - 10)?;
        fleet.api.kubectl(&["delete", "pod/job", "--force"])?;
        has_free(512 - 10)?;
        assert_eq!(fleet.volume_counts()?, [0, 0]);

        // A mistake in a class must not look like a lack of room.
        let mistakes = [
            ("value", json!({ "type": "imgae" }), "\"type\" has a bad value; give directory, image or thin"),
            (
                "name",
                json!({ "fs_type": "xfs" }),
                "\"fs_type\" is unknown; name the filesystem with csi.storage.k8s.io/fstype",
            ),
            (
                "reserved",
                json!({ "csi.storage.k8s.io/fs-type": "xfs" }),
                "fs-type; remove it, or follow csi.storage.k8s.io/ with fstype",
            ),
        ];
        for (name, parameters, _) in &mistakes {
            fleet.add_waiting_class(name, parameters.clone())?;
            fleet.add_claim(name, name, json!({}))?;
            fleet.add_pod(name, "small", json!({ "persistentVolumeClaim": { "claimName": name } }))?;
        }
        for (name, _, words) in mistakes {
            fleet.expect_failure(name, words)?;
            fleet.api.delete(&format!("storageclass/{name}"))?;
        }
        fleet.add_waiting_class("name", json!({ "fsType": "btrfs", "type": "directory" }))?;
        assert_eq!(fleet.bound("name")?["spec"]["csi"]["fsType"], "btrfs");
        fleet.api.delete("storageclass/name")?;

        fleet.api.delete("node/small")?;
        wait_for_capacities(&fleet, "only large is left", |all| matches!(all[..], [("large", _)]))?;
        fleet.api.delete("storageclass/solid")?;
        wait_for_capacities(&fleet, "none is left", |all| all.is_empty())?;

        fleet.add_waiting_class("again", json!({}))?;
        wait_for_capacities(&fleet, "one is back", |all| all.len() == 1)?;
        fleet.controller.terminate()?;
        fleet.api.delete(&format!("csidriver/{DRIVER}"))?;
        wait_for_capacities(&fleet, "an uninstall leaves none", |all| all.is_empty())
    })
}
