//! Snapshots that are backups.

use super::*;
use crate::harness::proto::{CreateSnapshotRequest, ListSnapshotsRequest, Snapshot};

fn as_backup(driver: &Client, name: &str, source: &Volume) -> Reply<Snapshot> {
    let parameters = [("backup".into(), "true".into())].into();
    Ok(driver
        .call(CreateSnapshotRequest { parameters, ..snapshot_request(name, source) })?
        .snapshot
        .unwrap_or_default())
}

#[test]
fn a_snapshot_that_is_a_backup_outlives_its_volume_and_is_listed_with_the_others() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, _) = start(sandbox)?;
        let (volume, target) = driver.mounted("data", Kind::Ext4)?;
        write_payload(&target, "earlier")?;
        let local = driver.snapshot("local", &volume)?;

        let backup = as_backup(&driver, "far", &volume)?;

        write_payload(&target, "later")?;
        assert!(backup.ready_to_use && backup.size_bytes == volume.created.capacity_bytes);
        assert_eq!(as_backup(&driver, "far", &volume)?, backup);
        as_backup(&driver, "far", &driver.create("other", Kind::Directory)?)
            .assert_fails(Code::AlreadyExists, "source");
        let page =
            |starting_token| driver.call(ListSnapshotsRequest { max_entries: 1, starting_token, ..Default::default() });
        let first = page(String::new())?;
        let second = page(first.next_token)?;
        let paged: Vec<_> = [first.entries, second.entries].concat().into_iter().filter_map(|it| it.snapshot).collect();
        assert_eq!((paged, &*second.next_token), (vec![local, backup.clone()], ""));

        driver.unmount(&volume).and_then(|()| driver.delete(&volume))?;
        let namesake = driver.create("data", Kind::Ext4)?;
        as_backup(&driver, "far", &namesake).assert_fails(Code::AlreadyExists, "source");
        let request = NewVolume::new("copy", Kind::Ext4).restoring(&backup);
        let copy = driver.create_with(request.clone())?;
        expect_payload(&driver.mount(&copy)?, "earlier")?;

        driver.delete_snapshot(&backup).and_then(|()| driver.delete_snapshot(&backup))?;
        assert_eq!((listed(&driver)?.len(), driver.create_with(request)?.id), (0, copy.id));
        driver
            .create_with(NewVolume::new("late", Kind::Ext4).restoring(&backup))
            .assert_fails(Code::NotFound, "not in the repository");
        Ok(())
    })
}

#[test]
fn without_a_repository_a_backup_is_refused_and_no_local_snapshot_stands_in() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;

        let reply = as_backup(&driver, "far", &driver.create("data", Kind::Directory)?);

        reply.assert_fails(Code::FailedPrecondition, "--backup-repository");
        assert_eq!(driver.list_snapshots()?, []);
        Ok(())
    })
}
