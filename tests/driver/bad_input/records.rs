//! Records that cannot be read.

use std::fs;

use crate::harness::proto::*;
use crate::harness::*;

#[test]
fn a_damaged_record_affects_its_own_volume_alone() -> Result<()> {
    sandbox(|sandbox| {
        let mut driver = sandbox.driver().start()?;
        let healthy = driver.create("healthy", Kind::Directory)?;
        for damage in [&b""[..], b"{\"name\": \"da", b"{}", b"\xff\0\xfe"] {
            let damaged = driver.create("damaged", Kind::Directory)?;
            let folder = driver.volume_folder(&damaged);
            write_payload(&folder.join("data"), "kept")?;
            fs::write(folder.join("record.json"), damage)?;
            driver.restart()?;

            let entries = driver.call(ListVolumesRequest::default())?.entries;
            assert_eq!(entries.len(), 2);
            for entry in entries {
                let condition = entry.status.and_then(|status| status.volume_condition).context("no condition")?;
                assert_eq!(condition.abnormal, entry.volume.context("no volume")?.volume_id == damaged.id);
            }
            driver.create("damaged", Kind::Directory).assert_fails(Code::DataLoss, "record");
            driver.stage(&damaged).assert_fails(Code::DataLoss, "record");
            expect_payload(&folder.join("data"), "kept")?;
            driver.mount(&healthy)?;
            driver.unmount(&healthy)?;

            driver.delete(&damaged)?;
            assert_eq!(driver.pool_entries("volumes")?, [healthy.key()]);
        }
        Ok(())
    })
}

#[test]
fn a_damaged_snapshot_is_never_ready_and_hides_no_other() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let volume = driver.create("data", Kind::Directory)?;
        let damaged = driver.snapshot("damaged", &volume)?;
        let folder = driver.pool().join("snapshots").join(&driver.pool_entries("snapshots")?[0]);
        let healthy = driver.snapshot("healthy", &volume)?;
        fs::write(folder.join("record.json"), "{")?;

        let ready: Vec<_> = driver.list_snapshots()?.into_iter().filter(|snapshot| snapshot.ready_to_use).collect();
        assert_eq!(ready, [healthy]);
        let restore = NewVolume::new("restored", Kind::Directory).restoring(&damaged);
        driver.create_with(restore).assert_fails(Code::DataLoss, "record");
        driver.delete_snapshot(&damaged)?;
        assert!(!folder.exists());
        Ok(())
    })
}
