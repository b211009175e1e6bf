//! A volume whose node has rebooted.

use crate::harness::*;

/// Leaves what a reboot leaves: the files, and no process, mount or loop device.
fn reboot(sandbox: &Sandbox, driver: &mut Driver) -> Result<()> {
    driver.kill()?;
    for mount in driver.mounts()?.iter().rev() {
        cmd!("umount", mount.target)?;
    }
    sandbox.detach_volumes()?;
    driver.restart()
}

test_each_store!(a_volume_mounts_with_its_data_after_a_reboot, and Xfs, Btrfs);
fn a_volume_mounts_with_its_data_after_a_reboot(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let mut driver = sandbox.driver().start()?;
    let (volume, _) = driver.mounted("data", kind)?;

    reboot(sandbox, &mut driver)?;

    expect_payload(&driver.mount(&volume)?, "data")
}

test_each_store!(publish_without_stage_after_a_reboot_serves_the_real_volume);
fn publish_without_stage_after_a_reboot_serves_the_real_volume(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let mut driver = sandbox.driver().start()?;
    let (volume, target) = driver.mounted("data", kind)?;
    reboot(sandbox, &mut driver)?;

    let no_staging_path = proto::NodePublishVolumeRequest {
        staging_target_path: String::new(),
        ..driver.publish_request(&volume, &target)
    };
    driver.call(no_staging_path).assert_fails(Code::FailedPrecondition, "staging");
    expect_payload(&driver.publish(&volume, "pod")?, "data")?;

    driver.unmount(&volume)?;
    driver.expect_nothing_attached(sandbox)
}

test_each_store!(cleanup_after_a_reboot_succeeds);
fn cleanup_after_a_reboot_succeeds(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let mut driver = sandbox.driver().start()?;
    let (volume, target) = driver.mounted("data", kind)?;
    reboot(sandbox, &mut driver)?;

    driver.unmount(&volume)?;

    assert!(!target.exists() && is_bare(&driver.staging(&volume))?);
    assert_eq!(driver.pool_entries("rescued")?, [""; 0]);
    Ok(driver.delete(&volume)?)
}
