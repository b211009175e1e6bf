//! An image is formatted once, and only when it is proven blank.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use crate::harness::*;

test_each_kind!(an_image_gets_the_filesystem_asked_for: Ext4, Xfs, Btrfs);
fn an_image_gets_the_filesystem_asked_for(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, target) = driver.mounted("data", kind)?;

    assert_eq!(mounts_at(&target)?[0].filesystem, kind.fs_type());
    driver.unmount(&volume)?;
    check_filesystem(&driver.image(&volume), kind)
}

test_each_kind!(the_smallest_image_can_be_formatted: Ext4, Xfs, Btrfs);
fn the_smallest_image_can_be_formatted(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let volume = driver.create_with(NewVolume::new("data", kind).size(1))?;
    let target = driver.mount(&volume)?;

    write_payload(&target, "fits")?;
    expect_payload(&target, "fits")
}

#[test]
fn a_block_volume_is_never_formatted() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let volume = driver.create("data", Kind::Block)?;

        let content = fs::read(driver.mount(&volume)?)?;

        assert!(content == vec![0; volume.created.capacity_bytes.try_into()?]);
        Ok(())
    })
}

test_each_kind!(a_preallocated_image_stays_allocated_when_formatted: Ext4, Xfs, Btrfs);
fn a_preallocated_image_stays_allocated_when_formatted(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let volume = driver.create_with(NewVolume::new("data", kind).parameter("preallocate", "true"))?;

    write_payload(&driver.mount(&volume)?, "data")?;
    driver.unmount(&volume)?;

    let image = fs::metadata(driver.image(&volume))?;
    assert!(image.blocks() * 512 >= image.len(), "{} of {} bytes are allocated", image.blocks() * 512, image.len());
    Ok(())
}

#[test]
fn an_image_is_sparse_by_default() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let volume = driver.create_with(NewVolume::new("data", Kind::Ext4).size(GIB))?;
        driver.mount(&volume)?;

        let image = fs::metadata(driver.image(&volume))?;
        assert!(image.blocks() * 512 < image.len() / 10);
        Ok(())
    })
}

test_each_kind!(an_image_that_is_missing_for_a_while_is_not_replaced: Ext4, Block);
fn an_image_that_is_missing_for_a_while_is_not_replaced(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, _) = driver.mounted("data", kind)?;
    driver.unmount(&volume)?;
    let (image, elsewhere) = (driver.image(&volume), sandbox.path("elsewhere"));

    fs::rename(&image, &elsewhere)?;
    let refusal = driver.stage(&volume).expect_err("there is no image");
    assert!(refusal.message().contains("image"), "{refusal}");
    assert!(!image.exists());
    driver.expect_nothing_attached(sandbox)?;

    fs::rename(&elsewhere, &image)?;
    expect_payload(&driver.mount(&volume)?, "data")
}

#[test]
fn an_image_that_is_unreadable_for_a_while_is_not_formatted() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (volume, _) = driver.mounted("data", Kind::Ext4)?;
        driver.unmount(&volume)?;
        let mkfs = driver.fail_tool("mkfs.ext4")?;
        let failed_disk = sandbox.disk("failed", "xfs", Kind::Xfs.small_size())?;
        let (image, copy) = (driver.image(&volume), failed_disk.path().join("image"));
        fs::copy(&image, &copy)?;
        cmd!("mount", "--bind", copy, image)?;
        cmd!("xfs_io", "-x", "-c", "shutdown", failed_disk.path())?;

        driver.stage(&volume).assert_fails(Code::DataLoss, "Input/output error");
        driver.expect_nothing_attached(sandbox)?;

        rustix::mount::unmount(&image, rustix::mount::UnmountFlags::empty())?;
        assert_eq!(mkfs.calls()?, 0);
        expect_payload(&driver.mount(&volume)?, "data")
    })
}

fn assert_stage_is_refused_and_changes_nothing(sandbox: &Sandbox, driver: &Driver, volume: &Volume) -> Result<()> {
    let before = fs::read(driver.image(volume))?;
    driver.stage(volume).assert_fails(Code::FailedPrecondition, "it holds");
    assert!(fs::read(driver.image(volume))? == before, "the image changed");
    driver.expect_nothing_attached(sandbox)
}

#[test]
fn another_filesystem_is_left_untouched() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let volume = driver.create("data", Kind::Ext4)?;
        cmd!("mkfs.btrfs", "--quiet", "--mixed", driver.image(&volume))?;

        assert_stage_is_refused_and_changes_nothing(sandbox, &driver, &volume)
    })
}

#[test]
fn a_filesystem_that_lost_its_superblock_is_left_untouched() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (volume, _) = driver.mounted("data", Kind::Ext4)?;
        driver.unmount(&volume)?;
        File::options().write(true).open(driver.image(&volume))?.write_all_at(&vec![0; 1 << 20], 0)?;

        assert_stage_is_refused_and_changes_nothing(sandbox, &driver, &volume)
    })
}

#[test]
fn an_image_that_was_cut_to_nothing_is_not_taken_for_a_new_one() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (volume, _) = driver.mounted("data", Kind::Ext4)?;
        driver.unmount(&volume)?;
        fs::write(driver.image(&volume), "")?;
        let mkfs = driver.fail_tool("mkfs.ext4")?;

        driver.stage(&volume).expect_err("the data is gone");

        assert_eq!(mkfs.calls()?, 0);
        driver.expect_nothing_attached(sandbox)
    })
}

#[test]
fn one_unknown_byte_at_the_very_end_prevents_a_format() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let volume = driver.create("data", Kind::Ext4)?;
        let image = File::options().write(true).open(driver.image(&volume))?;
        image.write_all_at(b"x", image.metadata()?.len() - 1)?;

        assert_stage_is_refused_and_changes_nothing(sandbox, &driver, &volume)
    })
}

#[test]
fn a_failed_format_reports_the_tools_words_and_can_be_retried() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let volume = driver.create("data", Kind::Ext4)?;

        let mkfs = driver.fail_tool("mkfs.ext4")?;
        driver.stage(&volume).assert_fails(Code::Internal, "injected failure");
        driver.expect_nothing_attached(sandbox)?;

        drop(mkfs);
        write_payload(&driver.mount(&volume)?, "data")
    })
}

#[test]
fn an_ext4_with_recorded_errors_is_checked_before_it_is_mounted() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (volume, _) = driver.mounted("data", Kind::Ext4)?;
        driver.unmount(&volume)?;
        cmd!("debugfs", "-w", "-R", "set_super_value state 3", driver.image(&volume))?;
        let has_errors = || anyhow::Ok(cmd!("dumpe2fs", "-h", driver.image(&volume))?.contains("with errors"));
        assert!(has_errors()?);

        expect_payload(&driver.mount(&volume)?, "data")?;

        driver.unmount(&volume)?;
        assert!(!has_errors()?);
        Ok(())
    })
}
