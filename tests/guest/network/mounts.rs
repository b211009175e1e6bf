//! A node knows its own mounts, however the pool is mounted. These tests also run on the newest kernel.

use std::fs;

use super::site::{Site, test_on};
use crate::harness::*;

test_on!(a_default_volume_is_written_handed_over_copied_and_deleted: Nfs42, Nfs3, Smb, Ipv6, Subfolder, Container, RootSquash, AllSquash);
fn a_default_volume_is_written_handed_over_copied_and_deleted(site: &Site) -> Result<()> {
    let [mut a, b] = site.start()?;
    let volume = a.create_with(NewVolume::new("data", Kind::Directory).without_parameters())?;
    let target = a.mount(&volume)?;
    write_payload(&target, "data")?;
    expect_payload(&a.content(&volume), "data")?;
    a.restart()?;

    assert_eq!((a.mount(&volume)?, mounts_at(&target)?.len()), (target.clone(), 1));
    assert!(a.stats(&volume, &target)?.volume_condition.is_some_and(|condition| !condition.abnormal));
    a.delete(&volume).assert_fails(Code::FailedPrecondition, "still in use at");
    b.delete(&volume).assert_fails(Code::FailedPrecondition, "on node node-a");
    b.stage(&volume).assert_fails(Code::FailedPrecondition, "on node node-a");
    // One mounted volume must not pass for another, or for the pool.
    a.use_once("neighbour", Kind::Directory)?;

    a.unmount(&volume)?;
    let target = b.mount(&volume)?;
    expect_payload(&target, "data")?;
    let snapshot = a.snapshot("copy", &volume)?;
    write_payload(&target, "changed")?;
    let restored = b.create_with(NewVolume::new("restored", Kind::Directory).restoring(&snapshot))?;
    expect_payload(&a.mount(&restored)?, "data")?;

    a.unmount(&restored)?;
    b.unmount(&volume)?;
    b.delete(&restored)?;
    a.delete(&volume)?;
    b.delete_snapshot(&snapshot)?;
    for folder in ["volumes", "snapshots", "tmp", "claims", "rescued"] {
        wait_until(&format!("{folder} is empty"), || Ok(a.pool_entries(folder)?.is_empty()))?;
    }
    assert_eq!([a.mounts()?, b.mounts()?], [[], []]);
    Ok(())
}

test_on!(an_existing_folder_is_mounted_on_both_nodes_and_stays: Nfs42, Subfolder, Smb);
fn an_existing_folder_is_mounted_on_both_nodes_and_stays(site: &Site) -> Result<()> {
    let [a, b] = site.start()?;
    let films = a.pool().join("media/old films");
    fs::create_dir_all(&films)?;
    write_payload(&films, "films")?;
    let volume = Volume::with_id("folder:media/old films", Kind::Directory).mode(Mode::MultiNodeMultiWriter);

    for node in [&a, &b] {
        expect_payload(&node.mount(&volume)?, "films")?;
    }
    for node in [&a, &b] {
        node.unmount(&volume)?;
        assert_eq!(node.mounts()?, []);
    }

    b.delete(&volume)?;
    expect_payload(&films, "films")
}

test_on!(a_mount_that_has_no_claim_gets_one_when_its_driver_starts: Nfs42);
fn a_mount_that_has_no_claim_gets_one_when_its_driver_starts(site: &Site) -> Result<()> {
    let [mut a, b] = site.start()?;
    let (volume, _) = a.mounted("data", Kind::Directory)?;
    a.kill()?;
    fs::remove_dir_all(a.pool().join("claims"))?;

    a.restart()?;

    wait_until("the mount is claimed", || Ok(!a.pool_entries("claims")?.is_empty()))?;
    b.delete(&volume).assert_fails(Code::FailedPrecondition, "on node node-a");
    a.unmount(&volume)?;
    Ok(b.delete(&volume)?)
}
