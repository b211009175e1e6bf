//! A driver that is killed, or loses an answer, after each request that changes something.

use serde_json::{Value, json};

use super::cluster::*;
use crate::harness::proto::*;
use crate::harness::{Volume, *};

/// Starts `request` and kills the driver once LINSTOR has made change number `step`. False if there are not so many.
fn kill_after(cluster: &Cluster, driver: &mut Driver, step: usize, request: impl Rpc) -> Result<bool> {
    cluster.inject(CHANGE, json!({"hold": "after", "skip": step}))?;
    let pending = driver.spawn(request);
    wait_until("the step is reached", || Ok(pending.is_finished() || cluster.state()?["held"] != json!([])))?;
    let is_held = !pending.is_finished();
    if is_held {
        driver.restart()?;
    } else {
        pending.wait()?;
    }
    cluster.heal()?;
    Ok(is_held)
}

/// Each round makes `copy`, larger than its source, and deletes it again.
fn survives_a_kill_at_each_step(
    cluster: &Cluster,
    driver: &mut Driver,
    wish: &NewVolume,
    label: Option<&str>,
) -> Result<()> {
    let before = (cluster.names("resources")?, cluster.snapshots()?, driver.list()?);
    for step in 0.. {
        let was_killed = kill_after(cluster, driver, step, wish.request.clone())?;
        let early = Volume::with_id("copy", wish.kind);
        if driver.list()?.contains(&early.id) || driver.get(&early).is_ok() {
            assert_eq!(cluster.layout(&early)?, "n1 n2 n3", "it was shown as ready after step {step}");
        }

        let copy = driver.create_with(wish.clone()).with_context(|| format!("after step {step}"))?;

        assert_eq!((cluster.layout(&copy)?.as_str(), copy.created.capacity_bytes), ("n1 n2 n3", 48 * MIB));
        assert_eq!(cluster.snapshots()?, before.1);
        check_filesystem(&cluster.device(&copy, "n2")?, wish.kind)?;
        label.map_or(Ok(()), |label| driver.expect_content(&copy, label))?;
        driver.delete(&copy)?;
        assert_eq!((cluster.names("resources")?, cluster.snapshots()?, driver.list()?), before);
        if !was_killed {
            ensure!(step >= 3, "only {step} steps were seen");
            break;
        }
    }
    Ok(())
}

fn copy() -> NewVolume {
    wish("copy", Kind::Ext4).size(48 * MIB)
}

#[test]
fn a_create_survives_a_kill_at_each_step() -> Result<()> {
    in_cluster(|cluster| {
        survives_a_kill_at_each_step(cluster, &mut cluster.driver("n1")?, &copy(), None)?;
        cluster.expect_empty()
    })
}

#[test]
fn a_restore_survives_a_kill_at_each_step() -> Result<()> {
    in_cluster(|cluster| {
        let mut driver = cluster.driver("n1")?;
        let snapshot = driver.snapshot("nightly", &driver.filled(wish("source", Kind::Ext4))?)?;
        survives_a_kill_at_each_step(cluster, &mut driver, &copy().restoring(&snapshot), Some("source"))
    })
}

#[test]
fn a_clone_survives_a_kill_at_each_step() -> Result<()> {
    in_cluster(|cluster| {
        let mut driver = cluster.driver("n1")?;
        let source = driver.filled(wish("source", Kind::Ext4))?;
        survives_a_kill_at_each_step(cluster, &mut driver, &copy().cloning(&source), Some("source"))
    })
}

#[test]
fn a_clone_works_on_releases_that_take_fewer_fields_and_survives_a_kill_there() -> Result<()> {
    in_cluster(|cluster| {
        let mut driver = cluster.driver("n1")?;
        let source = driver.filled(class("source", Kind::Ext4, &[("autoPlace", "2")]))?;
        let before = cluster.resource(&source)?["props"].take();
        for release in ["1.31.3", "1.29.2"] {
            cluster.control("settings", json!({"release": release, "clone_seconds": 0}))?;
            let wish = copy().parameter("resourceGroup", "own").cloning(&source);
            cluster.inject(CLONE, json!({"spoil": true}))?;
            driver.create_with(wish.clone()).assert_fails(Code::Internal, "cloning");

            let clone = driver.create_with(wish)?;

            assert_eq!(cluster.resource(&clone)?["group"], "own");
            driver.delete(&clone)?;
        }
        let encrypted = copy().parameter("layerList", "drbd luks storage").cloning(&source);
        driver.create_with(encrypted).assert_fails(Code::InvalidArgument, "LINSTOR 1.30");
        survives_a_kill_at_each_step(cluster, &mut driver, &copy().cloning(&source), Some("source"))?;
        assert_eq!(cluster.resource(&source)?["props"], before);
        Ok(())
    })
}

#[test]
fn a_snapshot_that_outlives_its_driver_is_not_ready_early_nor_taken_twice() -> Result<()> {
    in_cluster(|cluster| {
        let mut driver = cluster.driver("n1")?;
        let source = driver.filled(wish("source", Kind::Ext4))?;
        cluster.control("settings", json!({"snapshot_seconds": 2}))?;
        let flags =
            || Ok::<Vec<Value>, anyhow::Error>(cluster.snapshots()?.iter().map(|one| one["flags"].clone()).collect());
        let _first = driver.spawn(snapshot_request("nightly", &source));
        wait_until("the snapshot is begun", || Ok(flags()?.len() == 1))?;

        driver.restart()?;

        let is_listed = driver.list_snapshots()?.iter().any(|one| one.ready_to_use);
        assert!(!is_listed || flags()? == [json!(["SUCCESSFUL"])]);
        let snapshot = driver.snapshot("nightly", &source)?;
        assert_eq!((snapshot.ready_to_use, flags()?), (true, vec![json!(["SUCCESSFUL"])]));
        driver.expect_content(&driver.create_with(copy().restoring(&snapshot))?, "source")
    })
}

#[test]
fn deleting_a_volume_and_then_its_snapshot_survives_a_kill_at_each_step() -> Result<()> {
    in_cluster(|cluster| {
        let mut driver = cluster.driver("n1")?;
        for step in 0.. {
            let volume = driver.create_with(wish("data", Kind::Block))?;
            let snapshot = driver.snapshot("nightly", &volume)?;

            let request = DeleteVolumeRequest { volume_id: volume.id.clone(), ..Default::default() };
            let was_killed = kill_after(cluster, &mut driver, step, request)?;
            driver.delete(&volume)?;
            assert_eq!((cluster.layout(&volume)?.as_str(), driver.list_snapshots()?), ("", vec![snapshot.clone()]));

            let request = DeleteSnapshotRequest { snapshot_id: snapshot.snapshot_id.clone(), ..Default::default() };
            kill_after(cluster, &mut driver, step, request)?;
            driver.delete_snapshot(&snapshot)?;
            assert_eq!(cluster.names("resources")?, [""; 0], "after step {step}");
            if !was_killed {
                break;
            }
        }
        cluster.expect_empty()
    })
}

#[test]
fn a_lost_answer_at_any_step_of_a_create_is_retried_to_one_volume() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        for step in 0.. {
            cluster.inject(CHANGE, json!({"lose_reply": true, "skip": step}))?;
            let Err(failure) = driver.create_with(copy()) else {
                assert!(step >= 4, "only {step} steps were seen");
                break;
            };
            assert_eq!(failure.code(), Code::Unavailable, "{failure}");

            let volume = driver.create_with(copy())?;

            assert_eq!(cluster.layout(&volume)?, "n1 n2 n3");
            driver.delete(&volume)?;
            cluster.expect_empty()?;
        }
        Ok(())
    })
}

test_each_kind!(a_killed_mkfs_is_retried_to_a_sound_filesystem: Ext4, Xfs);
fn a_killed_mkfs_is_retried_to_a_sound_filesystem(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let cluster = Cluster::start(sandbox)?;
    let driver = cluster.driver("n1")?;

    cluster.inject(AUTOPLACE, json!({"spoil": true}))?;
    driver.create_with(wish("data", kind)).assert_fails(Code::Internal, "mkfs");
    // This time the driver does not learn of the failure.
    cluster.inject(AUTOPLACE, json!({"spoil": true, "lose_reply": true}))?;
    driver.create_with(wish("data", kind)).assert_fails(Code::Unavailable, "");
    let volume = driver.create_with(wish("data", kind))?;

    check_filesystem(&cluster.device(&volume, "n1")?, kind)
}

#[test]
fn a_create_that_outlasts_its_caller_is_not_started_twice() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        cluster.inject(AUTOPLACE, json!({"hold": "before"}))?;
        let first = driver.spawn(copy().request);
        wait_until("LINSTOR is asked to place it", || Ok(cluster.state()?["held"] != json!([])))?;

        first.hang_up();
        let second = driver.spawn(copy().request);
        cluster.heal()?;

        second.wait()?;
        let placings = cluster.changes()?.into_iter().filter(|one| one["path"].to_string().contains("autoplace"));
        assert_eq!(placings.count(), 1);
        Ok(())
    })
}
