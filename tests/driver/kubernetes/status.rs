//! `stowage status`, and commands that go by what Kubernetes refers to.

use serde_json::json;

use super::fleet::*;
use super::snapshots::install_snapshot_support;
use crate::commands::status::Status;
use crate::commands::{Outcome, stowage};
use crate::harness::*;

#[test]
fn status_compares_the_volumes_with_their_claims_and_delete_spares_what_is_referred_to() -> Result<()> {
    sandbox(|sandbox| {
        let mut fleet = Fleet::start(sandbox)?;
        install_snapshot_support(&mut fleet.api)?;
        let controller = fleet.controller.client();
        let typed = |line: &str| stowage(&controller, line.split(' '));
        fleet.add_waiting_class("local", json!({ "type": "directory" }))?;
        fleet.add_class("kept", json!({ "reclaimPolicy": "Retain", "parameters": { "type": "directory" } }))?;
        for (claim, node) in [("db", "large"), ("lost", "large"), ("far", "small")] {
            fleet.add_claim(claim, "local", json!({}))?;
            fleet.select(claim, node)?;
        }
        fleet.add_claim("again", "kept", json!({}))?;
        let handle = |claim| Result::<_>::Ok(text(&fleet.bound(claim)?["spec"]["csi"]["volumeHandle"]));
        let (db, far, old, old_object) = (handle("db")?, handle("far")?, handle("again")?, pv(&fleet.bound("again")?));
        handle("lost")?;
        let volumes = json!([{ "name": "data", "persistentVolumeClaim": { "claimName": "db" } }]);
        let spec =
            json!({ "nodeName": "large", "containers": [{ "name": "main", "image": "none" }], "volumes": volumes });
        fleet.add("v1", "Pod", "postgres", json!({ "spec": spec }))?;
        let class = json!({ "driver": super::cluster::DRIVER, "deletionPolicy": "Delete" });
        fleet.add("snapshot.storage.k8s.io/v1", "VolumeSnapshotClass", "local", class)?;
        let spec = json!({ "volumeSnapshotClassName": "local", "source": { "persistentVolumeClaimName": "db" } });
        fleet.add("snapshot.storage.k8s.io/v1", "VolumeSnapshot", "nightly", json!({ "spec": spec }))?;
        fleet.api.wait_for("volumesnapshot/nightly", "is ready", |it| it["status"]["readyToUse"] == true)?;

        let status = Status::of(&controller)?;
        assert_eq!(status.ids(), [""; 0]);
        assert_eq!(status.volume("default/db")["users"], json!(["pod default/postgres"]));
        assert_eq!(status.volume("default/far")["users"], json!([]));
        assert_eq!(typed("snapshot show nightly").json()?["known_as"], "default/nightly");
        assert!(typed("snapshot list").text()?.contains("default/nightly"));
        typed("volume delete lost --yes").assert_exits(4, "`kubectl delete pvc -n default lost`");
        typed("snapshot delete default/nightly --yes").assert_exits(4, "VolumeSnapshot default/nightly still refers");

        // A content keeps the handle that its snapshot had before a move.
        let snapshot = typed("snapshot show nightly").json()?;
        let (content, id) = (fleet.api.list("volumesnapshotcontents")?.remove(0), text(&snapshot["id"]));
        let content = format!("volumesnapshotcontent/{}", text(&content["metadata"]["name"]));
        fleet.api.patch_status(&content, json!({ "snapshotHandle": id.replace("@large", "@small") }))?;
        typed(&format!("snapshot delete {id} --yes")).assert_exits(4, "VolumeSnapshot default/nightly");
        fleet.api.patch_status(&content, json!({ "snapshotHandle": id }))?;

        typed("volume delete lost --yes --force").text()?;
        typed("snapshot delete default/nightly --yes --force").text()?;
        typed("volume create stray --size 16MiB --node large").text()?;
        fleet.api.delete("pvc/again")?;
        fleet.api.wait_for(&old_object, "is released", |it| it["status"]["phase"] == "Released")?;
        fleet.add_claim("again", "kept", json!({}))?;
        let new = handle("again")?;
        assert_eq!(typed("volume show default/again").json()?["id"], new);
        typed(&format!("volume delete {old} --yes")).assert_exits(4, "`kubectl delete pv pvc-");

        let status = Status::of(&controller)?;
        assert_eq!(status.ids(), ["volume.missing", "snapshot.lost", "volume.unreferenced", "volume.unreferenced"]);
        status.expect("volume.missing", &["claim default/lost has no data", "kubectl delete pvc -n default lost"]);
        status.expect("snapshot.lost", &["kubectl delete volumesnapshot -n default nightly"]);
        status.expect("volume.unreferenced", &["nothing refers to volume stray", "stowage adopt"]);
        status.expect("volume.unreferenced", &["only PersistentVolume", &old]);

        fleet.api.delete(&old_object)?;
        Status::of(&controller)?.expect("volume.twin", &[&old, "default/again, which has another volume now"]);
        typed(&format!("volume delete {old} stray --yes")).text()?;

        // What cannot be seen is neither called unreferenced nor deleted.
        let rights = fleet.forbid("clusterrole/stowage-controller", "persistentvolumes", "list")?;
        assert_eq!(Status::of(&controller)?.ids(), ["status.incomplete"]);
        typed(&format!("volume delete {db} --yes")).assert_exits(4, "cannot tell");
        assert_eq!(typed("volume show db").json()?["id"], db);
        fleet.api.patch("clusterrole/stowage-controller", rights)?;
        wait_until("the right is back", || Ok(Status::of(&controller)?.ids().contains(&"volume.missing")))?;

        // A node that is down has lost nothing, and the claims on the others are still found.
        fleet.small.kill()?;
        let status = Status::of(&controller)?;
        status.expect("node.down", &["small"]);
        assert_eq!(status.expect("volume.unreachable", &["claim default/far", "node small is down"])["subject"], far);
        assert_eq!(typed("volume show default/db").json()?["id"], db);
        typed("node forget small --yes").text()?;
        Status::of(&controller)?.expect("volume.missing", &["claim default/far has no data", "forgotten"]);
        Ok(())
    })
}
