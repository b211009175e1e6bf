//! Pools that are full, unmounted, too new, another node's or open to other users.

use std::fs;
use std::path::Path;

use super::{expect_empty_pool, listing};
use crate::harness::proto::*;
use crate::harness::{Volume, *};

#[test]
fn a_full_pool_refuses_more_and_can_still_be_emptied() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "ext4", 32 * MIB)?;
        let mut driver = sandbox.driver().pool(disk.path()).start()?;
        let new = |name, size| NewVolume::new(name, Kind::Directory).size(size);
        driver.create_with(new("large", 64 * MIB)).assert_fails(Code::ResourceExhausted, "free");
        let volume = driver.create_with(new("data", MIB))?;
        let target = driver.mount(&volume)?;

        fs::write(target.join("most"), vec![1; 18 << 20])?;
        driver.snapshot("copy", &volume).assert_fails(Code::ResourceExhausted, "free");
        driver.create_with(new("copy", MIB).cloning(&volume)).assert_fails(Code::ResourceExhausted, "free");
        assert!(driver.pool_entries("tmp")?.is_empty() && driver.pool_entries("snapshots")?.is_empty());

        assert!(fs::write(target.join("rest"), vec![1; 18 << 20]).is_err());
        cmd!("sync", "--file-system", target)?;
        while fs::write(target.join(fastrand::u64(..).to_string()), "crumb").is_ok() {}
        driver.restart()?;
        driver.create_with(new("small", 1)).assert_fails(Code::ResourceExhausted, "free");
        assert_eq!(driver.create_with(new("data", MIB))?, volume);

        driver.unmount(&volume)?;
        driver.delete(&volume)?;
        expect_empty_pool(&driver)?;
        driver.create_with(new("small", MIB))?;
        Ok(())
    })
}

/// Every call that needs the pool fails with `cause`, and `folder` stays as it is.
fn expect_unusable_pool(driver: &Driver, volume: &Volume, folder: &Path, cause: &str) -> Result<()> {
    let before = listing(folder)?;
    for reply in [
        driver.probe().map(drop),
        driver.create("new", Kind::Directory).map(drop),
        driver.list().map(drop),
        driver.call(GetCapacityRequest::default()).map(drop),
        driver.snapshot("new", volume).map(drop),
        driver.expand(volume, 64 * MIB).map(drop),
        driver.delete(volume),
        driver.stage(volume),
        driver.publish(volume, "late").map(drop),
    ] {
        reply.assert_fails(Code::FailedPrecondition, cause);
    }
    assert_eq!(listing(folder)?, before);
    Ok(())
}

fn nothing_is_written_where_the_disk_was(sandbox: &Sandbox, pool_on_disk: &str) -> Result<()> {
    let disk = sandbox.disk("disk", "ext4", 128 * MIB)?;
    let mut driver = sandbox.driver().pool(disk.path().join(pool_on_disk)).start()?;
    let volume = driver.create("data", Kind::Directory)?;
    write_payload(&driver.mount(&volume)?, "kept")?;

    disk.unmount()?;
    expect_unusable_pool(&driver, &volume, disk.path(), "mount")?;
    driver.restart()?;
    expect_unusable_pool(&driver, &volume, disk.path(), "mount")?;
    driver.unpublish(&volume, &driver.target(&volume, "pod"))?;
    assert_eq!(fs::read_dir(disk.path())?.count(), 0);

    disk.mount()?;
    driver.probe()?;
    expect_payload(&driver.mount(&volume)?, "kept")
}

#[test]
fn an_unmounted_pool_is_refused_until_it_is_back() -> Result<()> {
    sandbox(|sandbox| nothing_is_written_where_the_disk_was(sandbox, ""))
}

#[test]
fn a_pool_in_a_folder_of_an_unmounted_disk_is_refused_until_it_is_back() -> Result<()> {
    sandbox(|sandbox| nothing_is_written_where_the_disk_was(sandbox, "stowage/pool"))
}

#[test]
fn an_operator_can_start_afresh_after_losing_the_disk() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "tmpfs", 64 * MIB)?;
        let mut driver = sandbox.driver().pool(disk.path()).start()?;
        driver.create("lost", Kind::Directory)?;
        disk.unmount()?;
        driver.restart()?;
        driver.probe().assert_fails(Code::FailedPrecondition, "start-afresh");

        fs::write(disk.path().join("start-afresh"), "")?;
        driver.restart()?;

        let volume = driver.create("new", Kind::Directory)?;
        driver.restart()?;
        assert_eq!(driver.list()?, [volume.id]);
        Ok(())
    })
}

#[test]
fn a_pool_of_a_newer_format_is_left_alone() -> Result<()> {
    sandbox(|sandbox| {
        let mut driver = sandbox.driver().start()?;
        let volume = driver.create("data", Kind::Directory)?;
        driver.kill()?;
        fs::write(driver.pool().join("pool.json"), r#"{"format": 999, "layout": "unheard of"}"#)?;
        fs::write(driver.pool().join("tmp/precious"), "")?;
        let before = listing(driver.pool())?;

        driver.restart()?;

        expect_unusable_pool(&driver, &volume, driver.pool(), "999")?;
        assert_eq!(listing(driver.pool())?, before);
        Ok(())
    })
}

#[test]
fn the_pool_of_another_node_is_left_alone() -> Result<()> {
    sandbox(|sandbox| {
        let mut driver = sandbox.driver().start()?;
        let key = driver.create("data", Kind::Directory)?.key().to_owned();
        driver.kill()?;

        let renamed = driver.settings().node_id("node-b").start()?;

        let volume = Volume::with_id(&format!("{key}@node-b"), Kind::Directory);
        expect_unusable_pool(&renamed, &volume, renamed.pool(), "node-a")
    })
}

#[test]
fn the_lock_file_is_for_its_owner_alone_even_if_it_was_found_open_to_all() -> Result<()> {
    sandbox(|sandbox| {
        let mut driver = sandbox.driver().start()?;
        let locks = driver.pool().join("locks");
        driver.probe()?;
        assert_eq!(cmd!("stat", "--format=%a", locks)?, "600");

        cmd!("chmod", "644", locks)?;
        driver.restart()?;
        driver.probe()?;

        assert_eq!(cmd!("stat", "--format=%a", locks)?, "600");
        Ok(())
    })
}

#[test]
fn a_pool_that_is_bound_onto_itself_is_not_taken_for_a_missing_disk() -> Result<()> {
    sandbox(|sandbox| {
        let mut driver = sandbox.driver().start()?;
        let volume = driver.create_with(NewVolume::new("data", Kind::Directory))?;
        cmd!("mount", "--bind", driver.pool(), driver.pool())?;

        for _ in 0..2 {
            driver.restart()?;
            driver.get(&volume)?;
        }
        cmd!("umount", "--lazy", driver.pool()).map(drop)
    })
}
