//! The disk beneath a pool: its sectors, and its death.

use std::fs;

use super::*;
use crate::format1::unpack_pool;

fn disk_with_large_sectors(sandbox: &Sandbox, filesystem: &str) -> Result<Disk> {
    let disk = sandbox.disk("disk", filesystem, GIB)?;
    cmd!("umount", disk.path())?;
    let device = cmd!("losetup", "--find", "--show", "--sector-size=4096", disk.image()?)?;
    cmd!("wipefs", "--all", device)?;
    cmd!(format!("mkfs.{filesystem}"), "-q", device)?;
    cmd!("mount", device, disk.path())?;
    Ok(disk)
}

/// A file in the sysfs folder of the volume's loop device.
fn attribute(sandbox: &Sandbox, volume: &Volume, name: &str) -> Result<String> {
    let is_its = |device: &LoopDevice| device.backing_file.to_string_lossy().contains(volume.key());
    let device = sandbox.loop_devices()?.into_iter().find(is_its).context("no loop device")?;
    let folder = Path::new("/sys/block").join(device.path.file_name().context("no name")?);
    Ok(fs::read_to_string(folder.join(name))?.trim().to_owned())
}

test_each_kind!(an_image_is_cached_once_on_a_disk_with_4_kib_sectors: Reserved, Ext4, Xfs, Btrfs);
fn an_image_is_cached_once_on_a_disk_with_4_kib_sectors(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let disk = disk_with_large_sectors(sandbox, if kind == Kind::Reserved { "xfs" } else { "ext4" })?;
    let driver = driver_on(sandbox, &disk).start()?;
    // The least that the filesystem allows, where mkfs would choose its smallest blocks.
    let volume = driver.create_with(NewVolume::new("data", kind).size(MIB))?;
    write_payload(&driver.mount(&volume)?, "data")?;
    let clone = driver.create_with(NewVolume::new("clone", kind).size(0).cloning(&volume))?;

    for volume in [volume, clone] {
        expect_payload(&driver.mount(&volume)?, "data")?;
        assert_eq!(attribute(sandbox, &volume, "loop/dio")?, "1");
    }
    Ok(())
}

/// A partition table or a virtual machine's disk that is written to it counts in sectors of 512 bytes.
#[test]
fn a_raw_volume_has_small_sectors_on_a_disk_with_4_kib_sectors() -> Result<()> {
    sandbox(|sandbox| {
        let driver = driver_on(sandbox, &disk_with_large_sectors(sandbox, "ext4")?).start()?;

        let target = driver.mount(&driver.create_with(raw("data"))?)?;

        assert_eq!(cmd!("blockdev", "--getss", target)?, "512");
        Ok(())
    })
}

test_each_kind!(an_image_with_small_sectors_keeps_them_on_a_disk_with_4_kib_sectors: Ext4, Block);
fn an_image_with_small_sectors_keeps_them_on_a_disk_with_4_kib_sectors(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let disk = disk_with_large_sectors(sandbox, "ext4")?;
    unpack_pool(&sandbox.folder("disk/pool")?)?;
    let driver = driver_on(sandbox, &disk).start()?;
    let old = driver.create_with(crate::format1::request(&format!("{kind:?}"), kind))?;
    let snapshot = driver.snapshot(&format!("{kind:?}"), &old)?;
    let new = |name| NewVolume::new(name, kind).without_parameters();
    let clone = driver.create_with(new("clone").cloning(&old))?;
    let restored = driver.create_with(new("restored").restoring(&snapshot))?;

    for (volume, payload) in [(old, "current"), (clone, "current"), (restored, "earlier")] {
        let target = driver.mount(&volume)?;
        expect_payload(&target, payload)?;
        write_payload(&target, "changed")?;
        assert_eq!(attribute(sandbox, &volume, "queue/logical_block_size")?, "512");
    }
    Ok(())
}

test_each_kind!(a_dead_disk_does_not_stop_the_namesake_in_another_pool: Reserved, Block);
fn a_dead_disk_does_not_stop_the_namesake_in_another_pool(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    // Once shut down, xfs fails even a stat, and so every question about a loop device on it.
    let disk = sandbox.disk("disk", "xfs", 512 * MIB)?;
    let doomed = sandbox.node("doomed").node_id("node-a").pool(disk.path().join("pool")).start()?;
    let driver = sandbox.driver().start()?;
    // The drivers of other tests would release the dead device too, if they had a volume of this name.
    let name = format!("dead-namesake-{kind:?}").to_lowercase();
    let (namesake, _) = doomed.mounted(&name, kind)?;
    let (volume, _) = driver.mounted(&name, kind)?;
    assert_eq!(volume.id, namesake.id);

    cmd!("xfs_io", "-x", "-c", "shutdown", disk.path())?;

    driver.snapshot("copy", &volume)?;
    driver.unmount(&volume)?;
    expect_payload(&driver.mount(&volume)?, &name)?;
    driver.unmount(&volume)?;
    driver.delete(&volume)?;
    driver.use_once(&name, kind)
}
