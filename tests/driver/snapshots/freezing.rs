//! A volume is left as frozen or as thawed as it was found.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use rustix::process::Signal;

use super::restore;
use crate::harness::*;

/// Leaves the driver stopped in the middle of a snapshot, with the source frozen. Returns the source and its target.
fn pause_in_a_freeze(driver: &Driver, kind: Kind) -> Result<(Volume, PathBuf)> {
    let source = driver.create_with(NewVolume::new("source", kind).size(320 * MIB))?;
    let target = driver.mount(&source)?;
    // Enough data that the freeze lasts long enough to aim at.
    fs::write(target.join("bulk"), vec![1; 100 << 20])?;
    write_payload(&target, "kept")?;

    wait_until("the driver is stopped during a freeze", || {
        let call = driver.spawn(snapshot_request("copy", &source));
        while !call.is_finished() {
            if !driver.pool_entries("frozen")?.is_empty() {
                driver.pause()?;
                if is_frozen(&target)? {
                    return Ok(true);
                }
                driver.signal(Signal::CONT)?;
            }
            thread::sleep(Duration::from_millis(1));
        }
        driver.delete_snapshot(&call.wait()?.snapshot.context("no snapshot")?)?;
        Ok(false)
    })?;
    Ok((source, target))
}

fn a_freeze_left_by_a_kill_is_thawed_at_the_next_start(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let mut driver = sandbox.driver().start()?;
    let (source, target) = pause_in_a_freeze(&driver, kind)?;

    driver.kill_with_guardian()?;
    assert!(is_frozen(&target)?);
    driver.restart()?;
    driver.probe()?;

    assert!(!is_frozen(&target)?);
    assert_eq!(driver.list_snapshots()?, []);
    let restored = restore(&driver, "restored", kind, &driver.snapshot("copy", &source)?)?;
    expect_payload(&driver.mount(&restored)?, "kept")
}
test_each_kind!(a_freeze_left_by_a_kill_is_thawed_at_the_next_start: Reserved, Ext4, Xfs);

fn a_writer_goes_on_when_the_driver_dies_alone_during_a_freeze(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let mut driver = sandbox.driver().start()?;
    let (_, target) = pause_in_a_freeze(&driver, kind)?;
    let mut writer = Process::spawn(Command::new("touch").arg(target.join("during")))?;

    driver.kill()?;

    assert!(writer.wait()?.success() && !is_frozen(&target)?);
    write_payload(&target, "with no driver")
}
test_each_kind!(a_writer_goes_on_when_the_driver_dies_alone_during_a_freeze: Reserved, Xfs, Btrfs);

#[test]
fn a_snapshot_that_fails_leaves_its_source_thawed() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "tmpfs", 36 * MIB)?;
        let driver = sandbox.driver().pool(disk.path()).start()?;
        let source = driver.create("source", Kind::Ext4)?;
        let target = driver.mount(&source)?;
        fs::write(target.join("bulk"), vec![1; 20 << 20])?;

        driver.snapshot("copy", &source).assert_fails(Code::ResourceExhausted, "free");

        assert!(!is_frozen(&target)?);
        assert!(driver.pool_entries("tmp")?.is_empty() && driver.pool_entries("frozen")?.is_empty());
        Ok(())
    })
}

/// Backup tools freeze a volume in a hook, ask for a snapshot, and then thaw it.
fn a_volume_that_its_user_froze_is_copied_and_stays_frozen(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let source = driver.create("source", kind)?;
    let target = driver.mount(&source)?;
    write_payload(&target, "kept")?;
    cmd!("fsfreeze", "--freeze", target)?;

    let restored = restore(&driver, "restored", kind, &driver.snapshot("copy", &source)?)?;

    assert!(is_frozen(&target)? && driver.pool_entries("frozen")?.is_empty());
    expect_payload(&driver.mount(&restored)?, "kept")
}
test_each_kind!(a_volume_that_its_user_froze_is_copied_and_stays_frozen: Reserved, Ext4, Xfs, Btrfs);
