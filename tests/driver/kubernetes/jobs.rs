//! Claims and VolumeSnapshots whose copies take long.

use serde_json::{Value, json};

use super::cluster::DRIVER;
use super::fleet::{Fleet, pv, text};
use super::snapshots::install_snapshot_support;
use crate::harness::*;
use crate::jobs::{Hold, fill, jobs, wait_until_cancelled, wait_until_idle};

const SNAPSHOTS: &str = "snapshot.storage.k8s.io/v1";

fn start(sandbox: &Sandbox) -> Result<Fleet> {
    let mut fleet = Fleet::start(sandbox)?;
    install_snapshot_support(&mut fleet.api)?;
    fleet.add_waiting_class("folders", json!({ "type": "directory" }))?;
    fleet.add(SNAPSHOTS, "VolumeSnapshotClass", "plain", json!({ "driver": DRIVER, "deletionPolicy": "Delete" }))?;
    Ok(fleet)
}

/// Binds a claim on `large`, and returns its volume's id.
fn add_source(fleet: &Fleet, name: &str) -> Result<String> {
    fleet.add_claim(name, "folders", json!({}))?;
    fleet.select(name, "large")?;
    let volume = Volume::with_id(&text(&fleet.bound(name)?["spec"]["csi"]["volumeHandle"]), Kind::Directory);
    fill(&fleet.large, &volume, name)?;
    Ok(volume.id)
}

fn add_clone(fleet: &Fleet, name: &str, source: &str) -> Result<()> {
    fleet.add_claim(name, "folders", json!({ "dataSource": { "kind": "PersistentVolumeClaim", "name": source } }))?;
    fleet.select(name, "large")
}

fn add_snapshot(fleet: &Fleet, name: &str, source: &str) -> Result<()> {
    let spec = json!({ "volumeSnapshotClassName": "plain", "source": { "persistentVolumeClaimName": source } });
    fleet.add(SNAPSHOTS, "VolumeSnapshot", name, json!({ "spec": spec }))
}

fn wait_until_ready(fleet: &Fleet, snapshot: &str) -> Result<Value> {
    fleet.api.wait_for(snapshot, "is ready", |found| found["status"]["readyToUse"] == true)
}

/// The controller's Events whose `field` has this value.
fn events(fleet: &Fleet, field: &str, value: &str) -> Result<Vec<Value>> {
    let mut events = fleet.api.list("events")?;
    events.retain(|event| event["source"]["component"] == DRIVER && event[field] == value);
    Ok(events)
}

/// Runs `delete`, and waits until the controller has asked the driver to cancel.
fn cancel_by(fleet: &Fleet, delete: impl FnOnce() -> Result<()>) -> Result<()> {
    let before = fleet.controller.log()?;
    delete()?;
    wait_until_cancelled(&fleet.controller, &before)
}

fn expect_only_the_source(fleet: &Fleet) -> Result<()> {
    fleet.wait_until_no_order_is_left()?;
    wait_until("no content is left", || Ok(fleet.api.list("volumesnapshotcontents")?.is_empty()))?;
    fleet.api.wait_for("pvc/data", "has no finalizer", |claim| claim["metadata"]["finalizers"].is_null())?;
    wait_until_idle(&fleet.large)?;
    // A copy that ended just as its claim was deleted is still to be reclaimed.
    wait_until("only the source is left", || {
        let counts =
            (fleet.volume_counts()?, fleet.large.list_snapshots()?.len(), fleet.api.list("persistentvolumes")?.len());
        Ok(counts == ([0, 1], 0, 1))
    })
}

#[test]
fn copies_that_outlast_the_call_show_progress_and_end_without_a_warning() -> Result<()> {
    sandbox(|sandbox| {
        let fleet = start(sandbox)?;
        let ids = [add_source(&fleet, "one")?, add_source(&fleet, "two")?];
        let holds = [Hold::on(&fleet.large, &ids[0])?, Hold::on(&fleet.large, &ids[1])?];

        add_clone(&fleet, "clone", "one")?;
        add_snapshot(&fleet, "nightly", "two")?;

        for name in ["clone", "nightly"] {
            assert!(fleet.api.wait_for_event(name, "Copying")?.contains("copied on node large"));
        }
        // A call has two minutes, which is longer than one wait may last.
        for count in 2..=5 {
            wait_until(&format!("each copy is reported {count} times"), || {
                std::thread::sleep(std::time::Duration::from_secs(2));
                Ok(events(&fleet, "reason", "Copying")?.iter().all(|event| event["count"].as_u64() >= Some(count)))
            })?;
        }
        assert_eq!(fleet.controller.log()?.matches("the copy goes on").count(), 2);
        assert_eq!(fleet.api.get("vs/nightly")?["status"]["error"], Value::Null);
        holds.into_iter().for_each(Hold::release);

        let clone = Volume::with_id(&text(&fleet.bound("clone")?["spec"]["csi"]["volumeHandle"]), Kind::Directory);
        expect_payload(&fleet.large.mount(&clone)?, "one")?;
        wait_until_ready(&fleet, "vs/nightly")?;
        let mut reports: Vec<_> =
            events(&fleet, "reason", "Copying")?.iter().map(|event| text(&event["involvedObject"]["kind"])).collect();
        reports.sort();
        assert_eq!(reports, ["PersistentVolumeClaim", "VolumeSnapshot"]);
        assert_eq!(events(&fleet, "type", "Warning")?, [Value::Null; 0]);
        assert!(!fleet.controller.log()?.contains("retry_in"));
        Ok(())
    })
}

#[test]
fn deleting_its_object_cancels_a_copy_and_leaves_nothing() -> Result<()> {
    sandbox(|sandbox| {
        let mut fleet = start(sandbox)?;
        let source = add_source(&fleet, "data")?;

        let hold = Hold::on(&fleet.large, &source)?;
        add_clone(&fleet, "clone", "data")?;
        fleet.api.wait_for_event("clone", "Copying")?;
        cancel_by(&fleet, || fleet.api.delete("pvc/clone"))?;
        hold.release();
        expect_only_the_source(&fleet)?;

        let hold = Hold::on(&fleet.large, &source)?;
        add_snapshot(&fleet, "nightly", "data")?;
        fleet.api.wait_for_event("nightly", "Copying")?;
        // One that has to wait its turn shows no error, on which CloudNativePG would fail its backup.
        add_snapshot(&fleet, "queued", "data")?;
        assert!(fleet.api.wait_for_event("queued", "Waiting")?.contains("still running"));
        assert!(fleet.api.list("volumesnapshotcontents")?.iter().all(|it| it["status"]["error"].is_null()));
        fleet.api.delete("vs/queued")?;
        fleet.api.wait_until_gone("vs/queued")?;
        cancel_by(&fleet, || fleet.api.delete("vs/nightly"))?;
        hold.release();
        fleet.api.wait_until_gone("vs/nightly")?;
        expect_only_the_source(&fleet)?;

        // None of them was finished and then deleted.
        let log = fleet.controller.log()?;
        assert!(!log.contains("DeleteVolume") && !log.contains("DeleteSnapshot"));

        // The claim goes while there is no controller, and the next one finds only its order. If its cancel overtakes
        // its call, the call makes the copy anew, and that is then deleted.
        let hold = Hold::on(&fleet.large, &source)?;
        add_clone(&fleet, "orphan", "data")?;
        hold.wait()?;
        fleet.controller.kill()?;
        fleet.api.delete("pvc/orphan")?;
        fleet.api.kubectl(&["delete", "leases", "--all"])?;
        let before = fleet.controller.log()?;
        fleet.controller.restart()?;
        wait_until_cancelled(&fleet.controller, &before)?;
        hold.release();
        expect_only_the_source(&fleet)?;

        assert_eq!(events(&fleet, "type", "Warning")?, [Value::Null; 0]);
        Ok(())
    })
}

#[test]
fn a_failure_is_reported_and_a_slow_delete_is_explained() -> Result<()> {
    sandbox(|sandbox| {
        let mut fleet = start(sandbox)?;
        let source = add_source(&fleet, "data")?;

        // The copy fails while no controller listens.
        let hold = Hold::on(&fleet.large, &source)?;
        add_snapshot(&fleet, "nightly", "data")?;
        hold.wait()?;
        fleet.controller.kill()?;
        fleet.api.kubectl(&["delete", "leases", "--all"])?;
        hold.fail()?;
        wait_until_idle(&fleet.large)?;
        fleet.controller.restart()?;
        let content = text(&wait_until_ready(&fleet, "vs/nightly")?["status"]["boundVolumeSnapshotContentName"]);
        assert!(fleet.api.wait_for_event(&content, "SnapshotCreationFailed")?.contains("not permitted"));

        let hold = Hold::on_delete(&fleet.large, &fleet.large.list_snapshots()?[0].snapshot_id)?;
        fleet.api.delete("vs/nightly")?;
        assert!(fleet.api.wait_for_event(&content, "FreeingSpace")?.contains("still being freed"));
        fleet.api.wait_until_gone(&format!("vsc/{content}"))?;
        hold.release();
        wait_until_idle(&fleet.large)?;

        let hold = Hold::on(&fleet.large, &source)?;
        add_clone(&fleet, "clone", "data")?;
        hold.wait()?;
        hold.fail()?;
        fleet.expect_failure("clone", "not permitted")?;
        fleet.api.delete("pvc/clone")?;
        wait_until("the clone is gone", || Ok(fleet.api.list("persistentvolumes")?.len() == 1))?;
        expect_only_the_source(&fleet)?;

        let (volume, hold) = (pv(&fleet.bound("data")?), Hold::on_delete(&fleet.large, &source)?);
        fleet.api.delete("pvc/data")?;
        fleet.api.wait_until_gone(&volume)?;
        assert_eq!(jobs(&fleet.controller)?, [format!("delete {source}")]);
        let counts: Vec<_> = events(&fleet, "reason", "FreeingSpace")?.iter().map(|it| it["count"].clone()).collect();
        assert_eq!(counts, [1, 1]);
        hold.release();
        wait_until_idle(&fleet.large)
    })
}
