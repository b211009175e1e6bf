//! A volume is left as frozen or as thawed as it was found.

use std::{fs, thread};

use super::restore;
use crate::harness::*;

fn a_freeze_left_by_a_kill_is_thawed_at_the_next_start(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let mut driver = sandbox.driver().start()?;
    let source = driver.create_with(NewVolume::new("source", kind).size(320 * MIB))?;
    let target = driver.mount(&source)?;
    // Enough data that the copy lasts long enough to aim at.
    fs::write(target.join("bulk"), vec![1; 100 << 20])?;
    write_payload(&target, "kept")?;
    let copy_has_begun = |driver: &Driver| -> Result<bool> {
        let image = |name| fs::metadata(driver.pool().join("tmp").join(name).join("image"));
        Ok(driver.pool_entries("tmp")?.iter().flat_map(image).any(|image| image.len() > 0))
    };

    wait_until("a kill lands during the copy", || {
        driver.restart()?;
        wait_until("tmp is swept", || Ok(driver.pool_entries("tmp")?.is_empty()))?;
        driver.list_snapshots()?.iter().try_for_each(|snapshot| driver.delete_snapshot(snapshot))?;
        let call = driver.spawn(snapshot_request("copy", &source));
        while !copy_has_begun(&driver)? && !call.is_finished() {
            thread::yield_now();
        }
        driver.kill()?;
        is_frozen(&target)
    })?;
    driver.restart()?;
    driver.probe()?;

    assert!(!is_frozen(&target)?);
    assert_eq!(driver.list_snapshots()?, []);
    let restored = restore(&driver, "restored", kind, &driver.snapshot("copy", &source)?)?;
    expect_payload(&driver.mount(&restored)?, "kept")
}
test_each_kind!(a_freeze_left_by_a_kill_is_thawed_at_the_next_start: Ext4, Xfs);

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
test_each_kind!(a_volume_that_its_user_froze_is_copied_and_stays_frozen: Ext4, Xfs, Btrfs);
