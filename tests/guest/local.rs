//! The `local` backend on Debian's kernel, which is older than most and lets a mounted ext4 grow.

use crate::harness::*;

fn a_mounted_image_grows(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, target) = driver.mounted("data", kind)?;

    driver.expand(&volume, GIB)?;
    assert_eq!(driver.node_expand(&volume, &target, GIB)?.capacity_bytes, GIB);

    assert!(visible_size(&target)? > GIB / 10 * 9);
    expect_payload(&target, "data")?;
    driver.unmount(&volume)?;
    driver.expect_nothing_attached(sandbox)?;
    check_filesystem(&driver.image(&volume), kind)
}
test_each_kind!(a_mounted_image_grows: Ext4, Xfs, Btrfs);

fn a_restore_mounts_beside_its_source(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (source, source_target) = driver.mounted("source", kind)?;
    let snapshot = driver.snapshot("snapshot", &source)?;
    let restored = driver.create_with(NewVolume::new("restored", kind).restoring(&snapshot))?;

    let restored_target = driver.mount(&restored)?;

    expect_payload(&restored_target, "source")?;
    write_payload(&restored_target, "changed")?;
    expect_payload(&source_target, "source")?;
    for volume in [&source, &restored] {
        driver.unmount(volume)?;
        driver.delete(volume)?;
    }
    driver.expect_nothing_attached(sandbox)
}
test_each_kind!(a_restore_mounts_beside_its_source: Directory, Xfs, Btrfs);

/// This kernel cannot be asked about one mount, so the driver goes by the whole table.
#[test]
fn a_mounted_directory_is_neither_deleted_nor_mounted_twice() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (volume, target) = driver.mounted("data", Kind::Directory)?;

        assert_eq!(driver.mount(&volume)?, target);
        driver.delete(&volume).assert_fails(Code::FailedPrecondition, "still in use");

        assert_eq!(mounts_at(&target)?.len(), 1);
        driver.unmount(&volume)?;
        Ok(driver.delete(&volume)?)
    })
}
