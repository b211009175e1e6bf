//! `--extra-pool`: a node's further disks.

use std::fs;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use super::take_all_bytes;
use crate::commands::doctor::checkup;
use crate::commands::status::Status;
use crate::commands::{Outcome, stowage};
use crate::harness::proto::GetCapacityRequest;
use crate::harness::*;
use crate::peers::cluster::{node, owner};

fn with_fast(settings: DriverBuilder, folder: &Path) -> DriverBuilder {
    settings.flags([format!("--extra-pool=fast={}", folder.display())])
}

fn two_disks(sandbox: &Sandbox) -> Result<(Driver, Disk)> {
    let disk = sandbox.disk("fast", "ext4", 256 * MIB)?;
    Ok((with_fast(sandbox.driver(), disk.path()).start()?, disk))
}

fn fast(name: &str, kind: Kind) -> NewVolume {
    NewVolume::new(name, kind).parameter("pool", "fast")
}

fn capacity(driver: &Client) -> Result<i64> {
    let parameters = [("pool".into(), "fast".into())].into();
    Ok(driver.call(GetCapacityRequest { parameters, ..Default::default() })?.available_capacity)
}

/// Made with the payload `name`, and unmounted.
fn filled(driver: &Client, new: NewVolume) -> Result<Volume> {
    let (name, volume) = (new.request.name.clone(), driver.create_with(new)?);
    write_payload(&driver.mount(&volume)?, &name)?;
    driver.unmount(&volume)?;
    Ok(volume)
}

fn expect_holds(driver: &Client, volume: &Volume, payload: &str) -> Result<()> {
    expect_payload(&driver.mount(volume)?, payload)?;
    Ok(driver.unmount(volume)?)
}

fn lies_in(pool: &Path, volume: &Volume) -> bool {
    pool.join("volumes").join(volume.key()).join(volume.kind.content_name()).exists()
}

test_each_kind!(a_volume_and_its_snapshots_lie_on_the_disk_that_it_names: Directory, Reserved, Block);
fn a_volume_and_its_snapshots_lie_on_the_disk_that_it_names(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let (mut driver, disk) = two_disks(sandbox)?;
    let volume = filled(&driver, fast("data", kind))?;
    let snapshot = driver.snapshot("copy", &volume)?;
    driver.restart()?;

    assert!(lies_in(disk.path(), &volume) && !lies_in(driver.pool(), &volume));
    assert_eq!((driver.list()?, driver.list_snapshots()?), (vec![volume.id.clone()], vec![snapshot.clone()]));
    assert_eq!(stowage(&driver, ["volume", "show", "data"]).json()?["pool"], "fast");
    let other = NewVolume::new("data", kind).parameter("pool", "default");
    driver.create_with(other).assert_fails(Code::AlreadyExists, "pool");
    let copy = driver.create_with(NewVolume::new("copy", kind).parameter("pool", "default").restoring(&snapshot))?;
    assert!(lies_in(driver.pool(), &copy));
    expect_holds(&driver, &copy, "data")?;

    driver.delete_snapshot(&snapshot)?;
    [volume, copy].iter().try_for_each(|volume| driver.delete(volume))?;
    for folder in [disk.path(), driver.pool()].iter().flat_map(|pool| ["volumes", "snapshots"].map(|it| pool.join(it)))
    {
        assert_eq!(fs::read_dir(&folder).map_or(0, Iterator::count), 0, "{folder:?}");
    }
    Ok(())
}

#[test]
fn csi_sanity_passes() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("fast", "ext4", GIB)?;
        let driver = with_fast(sandbox.driver(), disk.path()).start()?;
        csi_sanity_with(&driver, &driver, Kind::Reserved, "pool: fast")?;
        driver.expect_nothing_attached(sandbox)
    })
}

#[test]
fn a_node_without_the_disk_gets_none_of_its_volumes_and_leaves_the_folder_empty() -> Result<()> {
    sandbox(|sandbox| {
        let (disk, bare) = (sandbox.disk("fast", "ext4", 256 * MIB)?, sandbox.folder("bare")?);
        let a = with_fast(node(sandbox, 0)?, &bare).start()?;
        let _others = [with_fast(node(sandbox, 1)?, disk.path()).start()?, node(sandbox, 2)?.start()?];

        for name in ["one", "two", "three", "four"] {
            assert_eq!(owner(&a.create_with(fast(name, Kind::Ext4))?), "node-b");
        }

        for (node, reason) in [("node-a", "not on a disk of its own"), ("node-c", "--extra-pool")] {
            a.create_with(fast("five", Kind::Ext4).requisite(&[node])).assert_fails(Code::ResourceExhausted, reason);
        }
        assert_eq!(fs::read_dir(bare)?.count(), 0);
        let status = Status::of(&a)?;
        let with_it: Vec<_> = status.items("pools").filter(|it| it["name"] == "fast").map(|it| &it["node"]).collect();
        assert_eq!(with_it, ["node-b"]);
        Ok(())
    })
}

#[test]
fn a_missing_disk_is_reported_loses_no_volume_and_stops_no_other_pool() -> Result<()> {
    sandbox(|sandbox| {
        let (mut driver, disk) = two_disks(sandbox)?;
        let volume = filled(&driver, fast("data", Kind::Ext4))?;
        driver.snapshot("copy", &volume)?;

        disk.unmount()?;
        driver.restart()?;

        driver.probe()?;
        driver.use_once("elsewhere", Kind::Ext4)?;
        assert_eq!(driver.list()?, [volume.id.as_str()]);
        assert!(driver.stage(&volume).is_err() && driver.delete(&volume).is_err());
        assert!(driver.create_with(fast("new", Kind::Ext4)).is_err());
        stowage(&driver, ["snapshot", "delete", "copy", "--yes"]).assert_exits(5, "not mounted");
        assert_eq!(fs::read_dir(disk.path())?.count(), 0);
        checkup(sandbox, &driver)?.expect("pool.mounted", "failure", &["pool fast"]);

        disk.mount()?;
        expect_holds(&driver, &volume, "data")
    })
}

#[test]
fn a_pool_that_hangs_or_is_full_stops_no_other() -> Result<()> {
    sandbox(|sandbox| {
        let (disk, folder) = (sandbox.disk("disk", "ext4", 64 * MIB)?, sandbox.folder("fast")?);
        let server = Process::spawn(Command::new("bindfs").arg("-f").args([disk.path(), &folder]))?;
        wait_until("it is mounted", || Ok(!mounts_at(&folder)?.is_empty()))?;
        let driver = with_fast(sandbox.driver(), &folder).start()?;
        let volume = filled(&driver, fast("data", Kind::Directory))?;

        take_all_bytes(&disk.path().join("filler"))?;
        assert_eq!(capacity(&driver)?, 0);
        driver.use_once("while-full", Kind::Reserved)?;

        server.signal(Signal::STOP)?;
        let stuck = driver.spawn(driver.stage_request(&volume));
        driver.probe()?;
        driver.use_once("while-hung", Kind::Reserved)?;
        assert_eq!(driver.list()?, [volume.id.as_str()]);

        server.signal(Signal::CONT)?;
        let _ = stuck.wait();
        fs::remove_file(disk.path().join("filler"))?;
        wait_until("the pool is back", || Ok(expect_holds(&driver, &volume, "data").is_ok()))
    })
}

test_each_kind!(a_volume_changes_pools_with_its_snapshots_and_keeps_its_id: Directory, Reserved);
fn a_volume_changes_pools_with_its_snapshots_and_keeps_its_id(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let (driver, disk) = two_disks(sandbox)?;
    let volume = filled(&driver, NewVolume::new("data", kind))?;
    let snapshot = driver.snapshot("copy", &volume)?;

    for (pool, to, from) in [("fast", disk.path(), driver.pool()), ("default", driver.pool(), disk.path())] {
        stowage(&driver, ["volume", "move", "data", "--pool", pool]).text()?;

        assert!(lies_in(to, &volume));
        wait_until("the old copy is gone", || Ok(!lies_in(from, &volume)))?;
        assert_eq!((driver.list()?, driver.list_snapshots()?), (vec![volume.id.clone()], vec![snapshot.clone()]));
        expect_holds(&driver, &volume, "data")?;
    }
    stowage(&driver, ["volume", "move", "data", "--pool", "slow"]).assert_exits(4, "slow");
    expect_holds(&driver, &driver.create_with(NewVolume::new("restored", kind).restoring(&snapshot))?, "data")
}

#[test]
fn a_volume_goes_to_the_pool_of_the_same_name_on_another_node_or_to_the_one_that_is_named() -> Result<()> {
    sandbox(|sandbox| {
        let disks = [sandbox.disk("a", "ext4", 128 * MIB)?, sandbox.disk("b", "ext4", 128 * MIB)?];
        let [a, b] = [0, 1].map(|index| with_fast(node(sandbox, index)?, disks[index].path()).start());
        let (a, _b, c) = (a?, b?, node(sandbox, 2)?.start()?);
        let volume = filled(&a, fast("data", Kind::Ext4).requisite(&["node-a"]))?;

        stowage(&a, ["volume", "move", "data", "--to", "node-b"]).text()?;
        assert!(lies_in(disks[1].path(), &volume));
        stowage(&a, ["volume", "move", "data", "--to", "node-c"]).assert_exits(4, "needs a pool fast");
        stowage(&a, ["volume", "move", "data", "--to", "node-c", "--pool", "default"]).text()?;

        expect_holds(&c, &Volume { id: format!("{}@node-c", volume.key()), ..volume }, "data")
    })
}

#[test]
fn a_default_pool_that_is_started_afresh_finds_the_volumes_of_the_others() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, _disk) = two_disks(sandbox)?;
        let volume = filled(&driver, fast("data", Kind::Ext4))?;

        fs::rename(driver.pool(), sandbox.path("lost"))?;
        fs::create_dir(driver.pool())?;
        fs::write(driver.pool().join("start-afresh"), "")?;

        expect_holds(&driver, &volume, "data")?;
        wait_until("it is listed", || Ok(driver.list()? == [volume.id.as_str()]))
    })
}

/// A release that knows only format 1 refuses to touch any other.
#[test]
fn the_new_kinds_have_records_of_format_2_and_a_driver_without_the_pool_deletes_nothing() -> Result<()> {
    sandbox(|sandbox| {
        let (mut driver, _disk) = two_disks(sandbox)?;
        let volume = filled(&driver, fast("data", Kind::Ext4))?;
        let encrypted = driver.create_with(NewVolume::new("secret", Kind::Ext4).parameter("encrypted", "true"))?;
        for (volume, format) in [(&volume, 2), (&encrypted, 2), (&driver.create("plain", Kind::Ext4)?, 1)] {
            let record: Value = serde_json::from_slice(&fs::read(driver.volume_folder(volume).join("record.json"))?)?;
            assert_eq!(record["format"], format);
        }
        driver.kill()?;

        let mut without = sandbox.driver().start()?;
        without.delete(&volume).assert_fails(Code::FailedPrecondition, "--extra-pool");
        without.kill()?;

        driver.restart()?;
        expect_holds(&driver, &volume, "data")
    })
}
