//! Usage and condition of a published volume.

use std::fs;
use std::path::Path;

use crate::harness::proto::volume_usage::Unit;
use crate::harness::proto::{
    ControllerGetVolumeHealthRequest, ControllerListVolumeHealthRequest, NodeGetVolumeHealthRequest, VolumeCondition,
    VolumeHealth, VolumeHealthErrorType, VolumeUsage,
};
use crate::harness::*;

fn usage(driver: &Driver, volume: &Volume, path: &Path, unit: Unit) -> Result<VolumeUsage> {
    driver.stats(volume, path)?.usage.into_iter().find(|usage| usage.unit() == unit).context("no such unit")
}

/// What a kubelet before 1.37 reads. A later one must learn of a bad volume too.
fn condition(driver: &Driver, volume: &Volume, path: &Path) -> Result<VolumeCondition> {
    let condition = driver.stats(volume, path)?.volume_condition.context("no condition")?;
    if condition.abnormal {
        let problems = health(driver, volume, path)?.health_statuses;
        ensure!(matches!(&problems[..], [one] if one.message == condition.message), "{problems:?}, {condition:?}");
    }
    Ok(condition)
}

fn health(driver: &Driver, volume: &Volume, path: &Path) -> Result<VolumeHealth> {
    let request = NodeGetVolumeHealthRequest {
        volume_id: volume.id.clone(),
        volume_publish_path: path.display().to_string(),
        staging_target_path: driver.staging(volume).display().to_string(),
    };
    driver.call(request)?.volume_health.context("no health")
}

test_each_store!(usage_follows_what_is_written if files, and Xfs);
fn usage_follows_what_is_written(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    // A disk of its own keeps other writers out of a directory's numbers.
    let disk = sandbox.disk("disk", "tmpfs", GIB)?;
    let driver = sandbox.driver().pool(disk.path()).start()?;
    let (volume, target) = driver.mounted("data", kind)?;
    let both = || [Unit::Bytes, Unit::Inodes].map(|unit| usage(&driver, &volume, &target, unit));
    let [bytes_before, inodes_before] = both();

    fs::write(target.join("file"), vec![1; 8 << 20])?;
    cmd!("sync", "--file-system", target)?;

    let [bytes, inodes] = both();
    let bytes = bytes?;
    assert!((8 * MIB..9 * MIB).contains(&(bytes.used - bytes_before?.used)), "{bytes:?}");
    assert!(bytes.available > 0 && bytes.used + bytes.available <= bytes.total, "{bytes:?}");
    assert_eq!(bytes.total, if kind.has_device() { visible_size(&target)? } else { kind.small_size() });
    assert_eq!(inodes?.used - inodes_before?.used, 1);
    Ok(())
}

#[test]
fn a_block_volume_reports_its_size() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (volume, target) = driver.mounted("data", Kind::Block)?;

        assert_eq!(usage(&driver, &volume, &target, Unit::Bytes)?.total, volume.created.capacity_bytes);
        Ok(())
    })
}

test_each_store!(stats_are_given_only_where_the_volume_is_mounted, and Btrfs);
fn stats_are_given_only_where_the_volume_is_mounted(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, target) = driver.mounted("data", kind)?;
    let (_, others_target) = driver.mounted("other", kind)?;

    for path in [target, driver.staging(&volume), driver.publish_read_only(&volume, "reader")?] {
        let condition = condition(&driver, &volume, &path)?;
        assert!(!condition.abnormal && !condition.message.is_empty(), "{path:?}: {condition:?}");
        assert_eq!(health(&driver, &volume, &path)?.health_statuses, []);
    }
    for path in [others_target, sandbox.folder("bare")?, sandbox.path("missing")] {
        driver.stats(&volume, &path).assert_fails(Code::NotFound, "not mounted");
    }
    Ok(())
}

test_each_store!(a_volume_whose_data_was_removed_is_abnormal_and_can_be_unmounted);
fn a_volume_whose_data_was_removed_is_abnormal_and_can_be_unmounted(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, target) = driver.mounted("data", kind)?;

    let content = driver.content(&volume);
    if content.is_dir() { fs::remove_dir_all(content) } else { fs::remove_file(content) }?;

    assert!(condition(&driver, &volume, &target)?.abnormal);
    driver.unmount(&volume)?;
    // The health calls also explain a volume that cannot be mounted.
    driver.create("sound", kind)?;
    let bad = health(&driver, &volume, &target)?;
    assert!(bad.volume_id == volume.id && bad.health_statuses[0].message.contains("damaged"), "{bad:?}");
    let one = driver.call(ControllerGetVolumeHealthRequest { volume_id: volume.id.clone() })?.volume_health;
    assert_eq!(one.as_ref(), Some(&bad));
    assert_eq!(driver.call(ControllerListVolumeHealthRequest::default())?.entries, [bad]);
    driver.expect_nothing_attached(sandbox)
}

test_each_kind!(a_filesystem_that_shut_down_is_abnormal_until_it_is_mounted_again: Ext4, Xfs);
fn a_filesystem_that_shut_down_is_abnormal_until_it_is_mounted_again(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, target) = driver.mounted("data", kind)?;

    cmd!("xfs_io", "-x", "-c", "shutdown", target)?;

    assert!(condition(&driver, &volume, &target)?.abnormal);
    driver.unmount(&volume)?;
    expect_payload(&driver.mount(&volume)?, "data")?;
    assert!(!condition(&driver, &volume, &target)?.abnormal);
    Ok(())
}

#[test]
fn an_ext4_that_has_met_an_error_is_abnormal_until_it_is_checked() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (volume, target) = driver.mounted("data", Kind::Ext4)?;

        fs::write(format!("/sys/fs/ext4/{}/trigger_fs_error", mounts_at(&target)?[0].device_name()?), "a test")?;

        wait_until("the volume is abnormal", || Ok(condition(&driver, &volume, &target)?.abnormal))?;
        driver.unmount(&volume)?;
        expect_payload(&driver.mount(&volume)?, "data")?;
        assert!(!condition(&driver, &volume, &target)?.abnormal);
        Ok(())
    })
}

test_each_store!(a_full_pool_shows_in_the_condition_unless_the_volume_is_reserved);
fn a_full_pool_shows_in_the_condition_unless_the_volume_is_reserved(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let disk = sandbox.disk("disk", "tmpfs", 48 * MIB)?;
    let driver = sandbox.driver().pool(disk.path()).start()?;
    let (volume, target) = driver.mounted("data", kind)?;
    let filler = disk.path().join("filler");

    fs::write(&filler, vec![1; 48 << 20]).expect_err("the disk is too small");

    let full = condition(&driver, &volume, &target)?;
    assert_eq!([full.abnormal, full.message.contains("pool is full")], [!kind.is_reserved(); 2], "{full:?}");
    let statuses: Vec<_> = health(&driver, &volume, &target)?.health_statuses.iter().map(|it| it.status()).collect();
    assert_eq!(statuses, Vec::from_iter(full.abnormal.then_some(VolumeHealthErrorType::Degraded)));
    fs::remove_file(filler)?;
    assert!(!condition(&driver, &volume, &target)?.abnormal);
    Ok(())
}

#[test]
fn a_volume_whose_pool_has_gone_is_inaccessible_and_its_message_fits_a_pods_status() -> Result<()> {
    sandbox(|sandbox| {
        let pool = sandbox.folder(vec!["x".repeat(200); 6].join("/"))?.join("pool");
        let driver = sandbox.driver().pool(&pool).start()?;
        let (volume, target) = driver.mounted("data", Kind::Directory)?;

        fs::rename(&pool, sandbox.path("elsewhere"))?;

        let [problem] = &health(&driver, &volume, &target)?.health_statuses[..] else { bail!("not one problem") };
        assert_eq!((problem.status(), problem.message.len()), (VolumeHealthErrorType::Inaccessible, 1024));
        Ok(())
    })
}
