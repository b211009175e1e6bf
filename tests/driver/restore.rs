//! Putting a volume back to a snapshot.

use std::fs;
use std::io::Write;
use std::thread;
use std::time::Instant;

use serde_json::{Value, json};

use crate::commands::Outcome;
use crate::harness::proto::Snapshot;
use crate::harness::*;
use crate::jobs::{Hold, OnTerminal, admin, filled, jobs, typed, wait_until_cancelled, wait_until_idle};
use crate::peers::cluster::three_and_a_controller;
use crate::shared::site::{Site, test_on};

const RESTORE: &str = "volume restore data --from-snapshot monday";

fn restore(driver: &Client, volume: &Volume, snapshot: &Snapshot) -> Reply<Value> {
    admin(driver, json!({ "restore": { "volume": volume.id, "snapshot": snapshot.snapshot_id } }))
}

fn write(node: &Driver, volume: &Volume, label: &str) -> Result<()> {
    write_payload(&node.mount(volume)?, label)?;
    Ok(node.unmount(volume)?)
}

fn expect(node: &Driver, volume: &Volume, label: &str) -> Result<()> {
    expect_payload(&node.mount(volume)?, label)?;
    Ok(node.unmount(volume)?)
}

/// A volume that holds `later`, and its snapshot `monday`, which holds the volume's name.
fn changed(controller: &Client, node: &Driver, wish: NewVolume) -> Result<(Volume, Snapshot)> {
    let volume = filled(controller, node, wish)?;
    let snapshot = controller.snapshot("monday", &volume)?;
    write(node, &volume, "later")?;
    Ok((volume, snapshot))
}

fn changed_here(driver: &Driver, kind: Kind) -> Result<(Volume, Snapshot)> {
    changed(driver, driver, NewVolume::new("data", kind))
}

test_each_store!(a_volume_goes_back_and_forth_under_its_id, and Xfs, Btrfs);
fn a_volume_goes_back_and_forth_under_its_id(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, monday) = changed_here(&driver, kind)?;
    if kind.has_files() {
        fs::write(driver.mount(&volume)?.join("newer"), "")?;
        driver.unmount(&volume)?;
    }
    let tuesday = driver.snapshot("tuesday", &volume)?;

    assert_eq!(typed(&driver, RESTORE).arg("--yes").json()?["id"], volume.id);

    assert!(!driver.mount(&volume)?.join("newer").exists());
    expect(&driver, &volume, "data")?;
    assert_eq!((driver.list()?, driver.list_snapshots()?.len()), (vec![volume.id.clone()], 2));
    assert_eq!(driver.create("data", kind)?, volume);
    if kind.is_reserved() {
        assert!(allocated_bytes(&driver.image(&volume))? >= volume.created.capacity_bytes);
    }

    // Writes after a restore do not reach the snapshot, and a repeat is a new restore.
    write(&driver, &volume, "again")?;
    restore(&driver, &volume, &monday)?;
    expect(&driver, &volume, "data")?;
    restore(&driver, &volume, &tuesday)?;
    driver.delete_snapshot(&tuesday)?;
    expect(&driver, &volume, "later")?;
    wait_until_idle(&driver)?;
    driver.expect_nothing_attached(sandbox)
}

test_each_store!(a_snapshot_of_an_earlier_volume_of_the_same_name_is_refused);
fn a_snapshot_of_an_earlier_volume_of_the_same_name_is_refused(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (earlier, monday) = changed_here(&driver, kind)?;
    driver.delete(&earlier)?;
    let volume = driver.create("data", kind)?;
    assert_eq!(volume.id, earlier.id);

    restore(&driver, &volume, &monday).assert_fails(Code::FailedPrecondition, "another volume");
    Ok(())
}

test_each_store!(a_volume_in_use_and_a_snapshot_of_another_are_refused);
fn a_volume_in_use_and_a_snapshot_of_another_are_refused(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, monday) = changed_here(&driver, kind)?;
    let foreign = driver.snapshot("foreign", &driver.create("other", kind)?)?;

    let refusal = restore(&driver, &volume, &foreign).err().context("it took the snapshot of another volume")?;
    assert!(matches!(refusal.code(), Code::InvalidArgument | Code::FailedPrecondition), "{refusal:?}");
    typed(&driver, "volume restore data --from-snapshot foreign").assert_exits(4, "another volume");
    typed(&driver, "volume restore data --from-snapshot missing").assert_exits(3, "snapshot list");
    typed(&driver, "volume restore data").assert_exits(2, "--from-snapshot");
    driver.mount(&volume)?;
    restore(&driver, &volume, &monday).assert_fails(Code::FailedPrecondition, "in use");
    typed(&driver, RESTORE).assert_exits(4, "still mounted");

    expect(&driver, &volume, "later")
}

test_each_store!(a_volume_that_has_grown_keeps_its_size);
fn a_volume_that_has_grown_keeps_its_size(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, monday) = changed_here(&driver, kind)?;
    driver.expand(&volume, 96 * MIB)?;
    expect(&driver, &volume, "later")?;

    assert_eq!(restore(&driver, &volume, &monday)?["size_bytes"], 96 * MIB);

    let target = driver.mount(&volume)?;
    assert!(visible_size(&target)? > 64 * MIB);
    assert!(!kind.is_reserved() || allocated_bytes(&driver.image(&volume))? >= 96 * MIB);
    expect_payload(&target, "data")
}

test_each_kind!(a_snapshot_from_before_the_first_mount_gives_an_empty_volume: Directory, Reserved);
fn a_snapshot_from_before_the_first_mount_gives_an_empty_volume(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let volume = driver.create("data", kind)?;
    let blank = driver.snapshot("blank", &volume)?;
    write(&driver, &volume, "later")?;

    restore(&driver, &volume, &blank)?;

    assert!(!driver.mount(&volume)?.join("payload").exists());
    Ok(())
}

#[test]
fn the_command_says_what_will_be_lost_and_asks() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (volume, _) = changed_here(&driver, Kind::Directory)?;
        typed(&driver, RESTORE).assert_exits(4, "give --yes");

        for (answer, code, label) in [("n\n", 4, "later"), ("y\n", 0, "data")] {
            let mut asking = OnTerminal::start(sandbox, typed(&driver, RESTORE))?;
            asking.wait_for("all that was written to volume data since 20")?;
            asking.keyboard.write_all(answer.as_bytes())?;

            assert_eq!(asking.process.wait()?.code(), Some(code));
            expect(&driver, &volume, label)?;
        }
        Ok(())
    })
}

test_each_kind!(a_restore_that_is_cancelled_or_fails_leaves_the_volume_as_it_was: Directory, Reserved);
fn a_restore_that_is_cancelled_or_fails_leaves_the_volume_as_it_was(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, monday) = changed_here(&driver, kind)?;
    let hold = Hold::on(&driver, &monday.snapshot_id)?;
    let restoring = OnTerminal::start(sandbox, typed(&driver, &format!("{RESTORE} --yes")))?;
    hold.wait()?;
    restoring.interrupt(" --cancel`")?;
    assert_eq!(jobs(&driver)?, [format!("restore {}", volume.id)]);

    let log = driver.log()?;
    let mut cancelling = Process::spawn(&mut typed(&driver, "volume restore data --cancel"))?;
    wait_until_cancelled(&driver, &log)?;
    hold.release();

    assert!(cancelling.wait()?.success());
    typed(&driver, "volume restore data --cancel").assert_exits(4, "no restore");
    wait_until_idle(&driver)?;
    expect(&driver, &volume, "later")?;

    let hold = Hold::on(&driver, &monday.snapshot_id)?;
    thread::scope(|scope| {
        let call = scope.spawn(|| restore(&driver, &volume, &monday));
        hold.wait()?;
        hold.fail()?;
        call.join().expect("the call does not panic").assert_fails(Code::FailedPrecondition, "not permitted");
        anyhow::Ok(())
    })?;
    wait_until_idle(&driver)?;
    expect(&driver, &volume, "later")
}

test_each_kind!(a_workload_that_starts_during_a_restore_loses_no_write: Directory, Reserved);
fn a_workload_that_starts_during_a_restore_loses_no_write(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, monday) = changed_here(&driver, kind)?;
    let hold = Hold::on(&driver, &monday.snapshot_id)?;
    let mut restoring = Process::spawn(typed(&driver, RESTORE).arg("--yes"))?;
    hold.wait()?;

    let mounted = driver.mount(&volume);
    mounted.iter().try_for_each(|target| write_payload(target, "meanwhile"))?;
    hold.release();

    // One of the two must give way.
    assert_eq!(restoring.wait()?.success(), mounted.is_err(), "{mounted:?}");
    driver.unmount(&volume)?;
    expect(&driver, &volume, if mounted.is_ok() { "meanwhile" } else { "data" })
}

#[test]
fn a_restore_with_no_room_for_a_second_copy_is_refused() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().pool(sandbox.disk("disk", "ext4", 128 * MIB)?.path()).start()?;
        let (volume, monday) = changed_here(&driver, Kind::Reserved)?;
        driver.create_with(NewVolume::new("filler", Kind::Reserved).size(driver.capacity()? - 16 * MIB))?;

        restore(&driver, &volume, &monday).assert_fails(Code::ResourceExhausted, "free");

        wait_until_idle(&driver)?;
        expect(&driver, &volume, "later")
    })
}

#[test]
fn a_controller_has_the_volumes_node_restore_it() -> Result<()> {
    sandbox(|sandbox| {
        let ([_a, mut b, _c], controller) = three_and_a_controller(sandbox)?;
        let (volume, monday) = changed(&controller, &b, NewVolume::new("data", Kind::Reserved).requisite(&["node-b"]))?;
        b.mount(&volume)?;
        typed(&controller, RESTORE).arg("--yes").assert_exits(4, "in use");
        b.unmount(&volume)?;

        typed(&controller, RESTORE).arg("--yes").text()?;

        expect(&b, &volume, "data")?;
        b.kill()?;
        restore(&controller, &volume, &monday).assert_fails(Code::Unavailable, "node-b");
        Ok(())
    })
}

test_on!(every_node_of_a_shared_pool_sees_the_restored_data: Bind, Bindfs);
fn every_node_of_a_shared_pool_sees_the_restored_data(site: &mut Site) -> Result<()> {
    let ([a, b, _c], controller) = site.start_as_peers()?;
    let (volume, monday) = changed(&controller, &a, NewVolume::new("data", Kind::Directory))?;
    b.mount(&volume)?;
    restore(&a, &volume, &monday).assert_fails(Code::FailedPrecondition, "node-b");
    b.unmount(&volume)?;

    restore(&controller, &volume, &monday)?;

    [&b, &a].into_iter().try_for_each(|node| expect(node, &volume, "data"))
}

test_on!(an_image_in_a_shared_pool_is_restored: Bind);
fn an_image_in_a_shared_pool_is_restored(site: &mut Site) -> Result<()> {
    let [a, b, _c] = site.start()?;
    let (volume, monday) = changed_here(&a, Kind::Ext4)?;
    b.mount(&volume)?;
    restore(&a, &volume, &monday).assert_fails(Code::FailedPrecondition, "node-b");
    b.unmount(&volume)?;

    restore(&a, &volume, &monday)?;

    expect(&b, &volume, "data")
}

test_each_kind!(a_kill_at_any_instant_leaves_the_old_data_or_the_new: Directory, Ext4, Reserved);
fn a_kill_at_any_instant_leaves_the_old_data_or_the_new(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    const KILLS: u32 = 16;
    let mut driver = sandbox.driver().start()?;
    let volume = driver.create("data", kind)?;
    let folders = |target: std::path::PathBuf| (0..20).map(move |index| target.join(index.to_string()));
    let version = |label: &'static str| {
        for folder in folders(driver.mount(&volume)?) {
            fs::create_dir_all(&folder)?;
            write_payload(&folder, label)?;
        }
        driver.unmount(&volume)?;
        anyhow::Ok((label, driver.snapshot(label, &volume)?))
    };
    let versions = [version("one")?, version("two")?];
    let started = Instant::now();
    restore(&driver, &volume, &versions[0].1)?;
    let (usual, mut present, mut random) = (started.elapsed(), 0, fastrand::Rng::with_seed(15));

    for kill in 0..KILLS {
        let (client, wanted) = (driver.client(), 1 - present);
        // The instants are spread over a whole restore and a little beyond.
        let delay = usual.mul_f64(1.3 * (f64::from(kill) + random.f64()) / f64::from(KILLS));
        let was_answered = thread::scope(|scope| {
            let call = scope.spawn(|| restore(&client, &volume, &versions[wanted].1));
            thread::sleep(delay);
            driver.kill()?;
            anyhow::Ok(call.join().expect("the call does not panic").is_ok())
        })?;
        driver.restart()?;

        let target = driver.mount(&volume)?;
        if was_answered || expect_payload(&target.join("0"), versions[wanted].0).is_ok() {
            present = wanted;
        }
        folders(target).try_for_each(|folder| expect_payload(&folder, versions[present].0))?;
        driver.unmount(&volume)?;
        wait_until_idle(&driver)?;
        assert_eq!((driver.list()?, driver.list_snapshots()?.len()), (vec![volume.id.clone()], 2));
    }
    if kind.has_device() { check_filesystem(&driver.image(&volume), kind) } else { Ok(()) }
}
