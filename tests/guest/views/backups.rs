//! A backup of a running image or disk is read from a passing snapshot, and a kill leaves nothing of that.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;

use super::devices::Mapping;
use super::scene::{Scene, reserved, stop_when};
use super::writer::{Writer, fill, round_in};
use crate::harness::proto::CreateSnapshotRequest;
use crate::harness::*;
use crate::server::{CloudVolume, any_device_has, with_controller};

const DISK_BYTES: i64 = 32 * MIB;

fn backup_request(name: &str, volume: &Volume) -> CreateSnapshotRequest {
    CreateSnapshotRequest { parameters: [("backup".into(), "true".into())].into(), ..snapshot_request(name, volume) }
}

/// Kills the driver and its guardians while a backup has the volume suspended, and starts it again.
fn kill_in_the_pause(driver: &mut Driver, volume: &Volume, writer: &Writer) -> Result<()> {
    let [mapping] = &Mapping::all()?[..] else { bail!("found {:?}", Mapping::all()) };
    let (usual, mut tries) = (mapping.target_type()?, 0);
    wait_until("the driver is stopped with the volume suspended", || {
        tries += 1;
        stop_when(driver, &driver.spawn(backup_request(&format!("try-{tries}"), volume)), || mapping.is_suspended())
    })?;

    driver.kill_with_guardian()?;
    assert!(mapping.is_suspended());
    driver.restart()?;

    writer.expect_progress()?;
    assert_eq!(driver.list_snapshots()?.len(), tries - 1);
    expect_no_snapshot(mapping, &usual)
}

fn expect_no_snapshot(mapping: &Mapping, usual: &str) -> Result<()> {
    wait_until("the snapshot and its store are gone", || {
        let has_store = any_device_has("loop/backing_file", |file| file.ends_with("(deleted)"))?;
        Ok(Mapping::all()? == [mapping.clone()] && mapping.target_type()? == usual && !has_store)
    })
}

/// Writes the file `name` of a new backup to `to`. The read is held up during `meanwhile`.
fn back_up(
    driver: &Driver,
    volume: &Volume,
    name: &str,
    to: &Path,
    meanwhile: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let [mapping] = &Mapping::all()?[..] else { bail!("found {:?}", Mapping::all()) };
    let view = || Mapping::all().ok()?.into_iter().find(|found| found != mapping && found.has_been_read());
    let (usual, call) = (mapping.target_type()?, driver.spawn(backup_request("whole", volume)));
    ensure!(stop_when(driver, &call, || view().is_some())?, "no snapshot was read: {:?}", call.wait());
    let view = view().context("the snapshot is gone")?;
    view.suspend()?;
    driver.signal(Signal::CONT)?;
    meanwhile()?;
    view.resume()?;

    let backup = call.wait()?.snapshot.context("no backup")?.snapshot_id;
    expect_no_snapshot(mapping, &usual)?;
    let (mut get, file) = (Command::new(STOWAGE), File::create(to)?);
    run(get.args(["backup", "get", &backup, name]).env("STOWAGE_ENDPOINT", driver.socket()).stdout(file.try_clone()?))?;
    Ok(file.sync_all()?)
}

/// Fails unless the writer goes on during a backup, which shows an instant before that.
fn expect_one_instant(sandbox: &Sandbox, driver: &Driver, volume: &Volume, writer: &Writer) -> Result<()> {
    let (copy, earliest, mut latest) = (sandbox.path("copy"), writer.round(), 0);
    back_up(driver, volume, if volume.kind.has_files() { "data" } else { "image" }, &copy, || {
        latest = writer.round() + 1;
        writer.expect_progress().and_then(|()| writer.expect_progress())
    })?;
    ensure!((earliest..=latest).contains(&round_in(&copy)?), "the backup is of another instant");
    Ok(())
}

#[test]
fn an_image_is_backed_up_at_one_instant_with_no_room_for_a_copy() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "ext4", 64 * MIB)?;
        let settings = Repository::with_cheap_key(sandbox)?.on(sandbox.driver().pool(disk.path().join("pool")));
        let mut scene = Scene::with(sandbox, settings, reserved("source", Kind::Ext4))?;
        scene.driver.snapshot("copy", &scene.source).assert_fails(Code::ResourceExhausted, "");
        let writer = Writer::start(&scene.target)?;

        kill_in_the_pause(&mut scene.driver, &scene.source, &writer)?;
        expect_one_instant(sandbox, &scene.driver, &scene.source, &writer)?;

        writer.stop()?;
        scene.expect_no_view()?;
        scene.finish()
    })
}

fn a_disk_is_backed_up_at_one_instant(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let disk = CloudVolume::small(kind, DISK_BYTES)?;
    let mut driver = Repository::with_cheap_key(sandbox)?.on(with_controller(sandbox, &disk)?).start()?;
    let target = disk.publish(&driver, "pod")?;
    fill(&target)?;
    let writer = Writer::start(&target)?;

    kill_in_the_pause(&mut driver, &disk.volume, &writer)?;
    expect_one_instant(sandbox, &driver, &disk.volume, &writer)?;

    let (last, reader) = (writer.stop()?, disk.publish_read_only(&driver, "reader")?);
    disk.disk.resize(2 * DISK_BYTES)?;
    driver.node_expand(&disk.volume, &target, 2 * DISK_BYTES)?;
    disk.unpublish(&driver, "pod")?;
    assert!(visible_size(&reader)? > DISK_BYTES);
    assert_eq!(round_in(&reader)?, last);
    // The mapping of a raw disk outlasts its last user, and must go even when the disk has gone first.
    if !kind.has_files() {
        disk.detach()?;
    }
    disk.unpublish(&driver, "reader")?;
    wait_until("the mapping is gone", || Ok(Mapping::all()?.is_empty()))
}
test_each_kind!(a_disk_is_backed_up_at_one_instant: Ext4, Block);

#[test]
fn an_encrypted_disk_in_use_is_backed_up_encrypted() -> Result<()> {
    // What does not compress is slow to store in the guest.
    const BYTES: i64 = 12 * MIB;
    sandbox(|sandbox| {
        let disk = CloudVolume::small(Kind::Ext4, BYTES)?.with_passphrase("secret");
        let copy = CloudVolume::small(Kind::Ext4, BYTES)?;
        let driver = Repository::with_cheap_key(sandbox)?.on(with_controller(sandbox, &disk)?).start()?;
        let target = disk.publish(&driver, "pod")?;
        write_payload(&target, "before")?;

        back_up(&driver, &disk.volume, "image", &copy.disk.path()?, || write_payload(&target, "after"))?;

        copy.publish(&driver, "pod").assert_fails(Code::FailedPrecondition, "it is encrypted");
        let copy = copy.with_passphrase("secret");
        expect_payload(&copy.publish(&driver, "pod")?, "before")?;
        expect_payload(&disk.publish(&driver, "second")?, "after")?;
        disk.disk.resize(2 * BYTES)?;
        driver.node_expand(&disk.volume, &target, 2 * BYTES)?;
        assert!(visible_size(&target)? > BYTES);
        for (volume, pod) in [(&copy, "pod"), (&disk, "pod"), (&disk, "second")] {
            volume.unpublish(&driver, pod)?;
        }
        assert_eq!(Mapping::all()?, []);
        Ok(())
    })
}
