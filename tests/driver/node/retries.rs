//! Kills, missed deadlines and calls that overlap.

use std::fs;

use crate::harness::*;

#[test]
fn a_format_that_outlasts_its_deadline_runs_once() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let volume = driver.create("data", Kind::Ext4)?;
        let mkfs = driver.hold_tool("mkfs.ext4")?;
        let first = driver.spawn(driver.stage_request(&volume));
        mkfs.wait_until_held()?;
        first.hang_up();

        driver.stage(&volume).assert_fails(Code::Aborted, "still running");
        driver.mounted("unaffected", Kind::Directory)?;
        mkfs.release()?;
        write_payload(&driver.mount(&volume)?, "data")?;

        assert_eq!(mkfs.calls()?, 1);
        driver.unmount(&volume)?;
        check_filesystem(&driver.image(&volume), Kind::Ext4)
    })
}

test_each_kind!(a_format_that_was_killed_midway_is_done_again: Ext4, Xfs, Btrfs);
fn a_format_that_was_killed_midway_is_done_again(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    // Leaves the signature that `blkid` looks for, but not the structures behind it. A run that only asks for
    // the tool's features passes.
    const STOP_HALFWAY: &str = r#"
        case "$*" in -N*|*list-all*) exec "$real" "$@";; esac
        "$real" "$@" || exit
        for device; do :; done
        dd if=/dev/zero of="$device" bs=4k seek=1 count=15 conv=notrunc,fsync &&
            dd if=/dev/zero of="$device" bs=1M seek=1 count=30 conv=notrunc,fsync && hold"#;
    let mut driver = sandbox.driver().start()?;
    let volume = driver.create("data", kind)?;
    let mkfs = driver.script_tool(&format!("mkfs.{}", kind.fs_type()), STOP_HALFWAY)?;
    let _interrupted = driver.spawn(driver.stage_request(&volume));
    mkfs.wait_until_held()?;

    driver.restart()?;
    wait_until("mkfs has died with the driver", || Ok(mkfs.running()? == 0))?;
    drop(mkfs);
    check_filesystem(&driver.image(&volume), kind).expect_err("the format was cut short");

    write_payload(&driver.mount(&volume)?, "data")?;
    driver.unmount(&volume)?;
    check_filesystem(&driver.image(&volume), kind)?;
    expect_payload(&driver.mount(&volume)?, "data")
}

/// Whether a thread of the driver is in uninterruptible sleep.
fn waits_for_a_disk(driver: &Driver) -> Result<bool> {
    let threads = fs::read_dir(format!("/proc/{}/task", driver.pid().as_raw_nonzero()))?;
    let mut states = threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("status")).ok());
    Ok(states.any(|status| status.contains("State:\tD")))
}

#[test]
fn a_slow_unstage_does_not_undo_the_stage_that_follows_it() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "ext4", 128 * MIB)?;
        let driver = sandbox.driver().pool(disk.path()).start()?;
        let (volume, target) = driver.mounted("data", Kind::Ext4)?;
        driver.unpublish(&volume, &target)?;
        // Unmounting writes to the image, and so waits for the pool to thaw.
        cmd!("fsfreeze", "--freeze", disk.path())?;
        let unstage = driver.spawn(driver.unstage_request(&volume));
        wait_until("unstage is stuck", || waits_for_a_disk(&driver))?;

        let stage = driver.spawn(driver.stage_request(&volume));
        driver.call(proto::NodeGetInfoRequest {})?;
        assert!(!unstage.is_finished() && !stage.is_finished());
        cmd!("fsfreeze", "--unfreeze", disk.path())?;
        unstage.wait()?;
        stage.wait()?;

        expect_payload(&driver.staging(&volume), "data")?;
        sandbox.expect_loop_devices(1)
    })
}
