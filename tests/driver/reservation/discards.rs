//! Deleted space goes back to the pool from a sparse image, and never from a reserved one.

use std::fs;

use super::*;

fn write_and_delete(target: &Path, mebibytes: usize) -> Result<()> {
    write_bulk(&target.join("bulk"), mebibytes)?;
    fs::remove_file(target.join("bulk"))?;
    cmd!("sync", "--file-system", target).map(drop)
}

fn expect_space_back(driver: &Driver, volume: &Volume, target: &Path, mebibytes: usize) -> Result<()> {
    let image = driver.image(volume);
    let limit = allocated_bytes(&image)? + i64::try_from(mebibytes)? * MIB / 3;
    write_and_delete(target, mebibytes)?;
    wait_until("the image has shrunk", || {
        cmd!("sync", "--file-system", target).and_then(|_| Ok(allocated_bytes(&image)? < limit))
    })
}

test_each_pool!(a_sparse_image_gives_deleted_space_back);
fn a_sparse_image_gives_deleted_space_back(sandbox: &Sandbox, disk: &Disk) -> Result<()> {
    let driver = driver_on(sandbox, disk).start()?;
    let volume = driver.create_with(NewVolume::new("data", Kind::Ext4).size(200 * MIB))?;
    let target = driver.mount(&volume)?;
    let free_before = disk.free()?;

    expect_space_back(&driver, &volume, &target, 150)?;

    cmd!("sync", "--file-system", disk.path())?;
    wait_until("the pool has the space", || Ok(free_before - disk.free()? < 50 * MIB))
}

#[test]
fn a_sparse_xfs_gives_deleted_space_back() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (volume, target) = driver.mounted("data", Kind::Xfs)?;
        expect_space_back(&driver, &volume, &target, 150)
    })
}

test_each_kind!(a_reserved_image_stays_reserved_even_when_it_is_mounted_with_discard: Ext4, Xfs, Btrfs);
fn a_reserved_image_stays_reserved_even_when_it_is_mounted_with_discard(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let mut driver = sandbox.driver().start()?;
    let volume = driver.create_with(NewVolume::new("data", kind).without_parameters().mount_flags(&["discard"]))?;
    let target = driver.mount(&volume)?;
    driver.restart()?;

    write_and_delete(&target, 16)?;
    let refusal = cmd!("fstrim", target).expect_err("the device takes no discards");

    assert!(refusal.to_string().contains("not supported"), "{refusal}");
    driver.unmount(&volume)?;
    expect_reserved(&driver, &volume)
}

/// The kernel keeps a loop device's limit on discards from one file to the next, whichever program attaches it.
#[test]
fn a_reserved_image_leaves_no_loop_device_that_refuses_discards_to_the_next_user() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (reserved, _) = driver.mounted("reserved", Kind::Reserved)?;
        let device = sandbox.loop_devices()?.pop().context("no loop device")?.path;
        let folder = Path::new("/sys/block").join(device.file_name().context("no name")?);
        let refuses_discards = || fs::read(folder.join("queue/discard_max_bytes")).is_ok_and(|limit| limit == b"0\n");
        assert!(refuses_discards());

        driver.unmount(&reserved)?;
        sandbox.expect_loop_devices(0)?;

        let (sparse, target) = driver.mounted("sparse", Kind::Ext4)?;
        expect_space_back(&driver, &sparse, &target, 21)?;
        // Another test's reserved image may have taken the device since.
        wait_until("the device is gone, reset or taken", || Ok(!refuses_discards() || folder.join("loop").exists()))
    })
}
