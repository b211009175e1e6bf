//! Whatever a workload can make in its volume, a delete removes.

use std::process::Command;

use crate::harness::*;

#[test]
fn protected_files_and_read_only_subvolumes_are_deleted() -> Result<()> {
    const SCRIPT: &str = "
        btrfs subvolume create live; mkdir live/folder; touch live/file live/log live/folder/file
        chattr +i live/file live/folder; chattr +a live/log; chmod 0555 live; chattr +i live
        btrfs subvolume snapshot -r live kept
        chattr +a .";
    sandbox(|sandbox| {
        let driver = sandbox.driver().pool(sandbox.disk("disk", "btrfs", 256 * MIB)?.path()).start()?;
        let volume = driver.create("data", Kind::Directory)?;
        run(Command::new("sh").args(["-ec", SCRIPT]).current_dir(driver.mount(&volume)?))?;
        driver.unmount(&volume)?;

        driver.delete(&volume)?;

        assert!(driver.pool_entries("volumes")?.is_empty() && driver.pool_entries("tmp")?.is_empty());
        Ok(())
    })
}
