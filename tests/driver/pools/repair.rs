//! Nothing replays, repairs or resizes a filesystem unless the pool has room for the writes.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::{Pieces, take_all_bytes};
use crate::harness::*;

const WITHOUT_ONLINE_GROWTH: [&str; 3] = ["setpriv", "--bounding-set", "-sys_resource"];

/// Leaves an unmounted image whose journal holds files that have no place in the pool yet. Returns their numbers.
fn overflow(driver: &Driver, volume: &Volume, disk: &Disk) -> Result<Vec<u64>> {
    let target = driver.mount(volume)?;
    let mut written = Pieces(&target).try_write(0..300);
    assert_eq!(written.len(), 300);
    take_all_bytes(&disk.path().join("filler"))?;
    written.extend(Pieces(&target).try_write(300..600));
    assert!(written.len() < 600, "the pool is not full");
    driver.unmount(volume)?;
    Ok(written)
}

test_each_kind!(stages_on_a_full_pool_lose_no_fsynced_file: Ext4, Xfs, Btrfs);
fn stages_on_a_full_pool_lose_no_fsynced_file(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let disk = sandbox.disk("disk", "ext4", 400 * MIB)?;
    let driver = sandbox.driver().pool(disk.path().join("pool")).start()?;
    let volume = driver.create_with(NewVolume::new("data", kind).size(kind.small_size().max(64 * MIB)))?;
    let written = overflow(&driver, &volume, &disk)?;

    for _ in 0..3 {
        take_all_bytes(&disk.path().join("filler"))?;
        driver.stage(&volume).assert_fails(Code::ResourceExhausted, "replay its journal");
    }
    fs::remove_file(disk.path().join("filler"))?;

    Pieces(&driver.mount(&volume)?).expect(&written)?;
    driver.unmount(&volume)?;
    driver.expect_nothing_attached(sandbox)?;
    check_filesystem(&driver.image(&volume), kind)
}

/// A script that has a neighbour take all of the pool just as the tool starts.
fn after_a_neighbour(disk: &Disk) -> String {
    format!(r#"cat /dev/zero >>'{}/neighbour' 2>/dev/null; exec "$real" "$@""#, disk.path().display())
}

#[test]
fn a_pool_that_fills_during_a_repair_loses_no_fsynced_file() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "tmpfs", 80 * MIB)?;
        let driver = sandbox.driver().pool(disk.path().join("pool")).start()?;
        let volume = driver.create_with(NewVolume::new("data", Kind::Ext4).size(64 * MIB))?;
        let written = overflow(&driver, &volume, &disk)?;
        fs::remove_file(disk.path().join("filler"))?;
        let fsck = driver.script_tool("e2fsck", &after_a_neighbour(&disk))?;

        let target = driver.mount(&volume)?;

        assert_eq!(fsck.calls()?, 1);
        fs::remove_file(disk.path().join("neighbour"))?;
        Pieces(&target).expect(&written)?;
        driver.unmount(&volume)?;
        check_filesystem(&driver.image(&volume), Kind::Ext4)
    })
}

#[test]
fn an_unmounted_resize_has_all_its_blocks_first_and_gives_back_the_unused() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "ext4", 400 * MIB)?;
        let driver = sandbox.driver().pool(disk.path().join("pool")).wrapper(WITHOUT_ONLINE_GROWTH).start()?;
        let (volume, _) = driver.mounted("data", Kind::Ext4)?;
        driver.unmount(&volume)?;
        driver.expand(&volume, 300 * MIB)?;
        let resize = driver.script_tool("resize2fs", &after_a_neighbour(&disk))?;

        // With too little room, the volume is served at its old size.
        cmd!("fallocate", "--length", "200M", disk.path().join("filler"))?;
        assert!(visible_size(&driver.mount(&volume)?)? < 32 * MIB);
        assert_eq!(resize.calls()?, 0);
        driver.unmount(&volume)?;
        fs::remove_file(disk.path().join("filler"))?;
        let target = driver.mount(&volume)?;

        assert_eq!(resize.calls()?, 1);
        assert!(visible_size(&target)? > 250 * MIB);
        assert!(driver.image(&volume).metadata()?.blocks() * 512 < 32 << 20);
        expect_payload(&target, "data")?;
        driver.unmount(&volume)?;
        check_filesystem(&driver.image(&volume), Kind::Ext4)
    })
}

test_each_kind!(a_preallocated_image_is_replayed_on_a_full_pool: Ext4, Xfs);
fn a_preallocated_image_is_replayed_on_a_full_pool(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let disk = sandbox.disk("disk", "ext4", 400 * MIB)?;
    let driver = sandbox.driver().pool(disk.path().join("pool")).start()?;
    let volume = driver.create_with(NewVolume::new("data", kind).parameter("preallocate", "true"))?;
    let target = driver.mount(&volume)?;
    write_payload(&target, "data")?;
    cmd!("xfs_io", "-x", "-c", "shutdown", target)?;
    driver.unmount(&volume)?;

    take_all_bytes(&disk.path().join("filler"))?;

    expect_payload(&driver.mount(&volume)?, "data")
}

test_each_kind!(a_snapshot_does_not_freeze_what_the_pool_has_no_room_to_flush: Ext4, Xfs);
fn a_snapshot_does_not_freeze_what_the_pool_has_no_room_to_flush(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let disk = sandbox.disk("disk", "xfs", 512 * MIB)?;
    let driver = sandbox.driver().pool(disk.path()).start()?;
    let (volume, target) = driver.mounted("data", kind)?;
    cmd!("fallocate", "--length", "2M", disk.path().join("little"))?;
    take_all_bytes(&disk.path().join("filler"))?;
    fs::remove_file(disk.path().join("little"))?;
    wait_until("the room is back", || Ok(rustix::fs::statvfs(disk.path())?.f_bavail >= 400))?;

    driver.snapshot("copy", &volume).assert_fails(Code::ResourceExhausted, "frozen for a copy");

    write_payload(&target, "still writable")
}
