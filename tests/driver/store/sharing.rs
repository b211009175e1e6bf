//! Several workloads on one volume, and several volumes at one path.

use std::fs::File;

use crate::harness::proto::{NodePublishVolumeRequest, NodeStageVolumeRequest};
use crate::harness::*;

test_each_store!(one_staging_path_never_serves_two_volumes);
fn one_staging_path_never_serves_two_volumes(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (first, _) = driver.mounted("first", kind)?;
    let second = driver.create("second", kind)?;
    let (mounts, loop_devices) = (driver.mounts()?, sandbox.count_devices()?);
    let (volume_id, target) = (second.id.clone(), driver.target(&second, "pod"));

    let stage = NodeStageVolumeRequest { volume_id: volume_id.clone(), ..driver.stage_request(&first) };
    driver.call(stage).assert_fails(Code::AlreadyExists, "already has");
    let publish = NodePublishVolumeRequest { volume_id: volume_id.clone(), ..driver.publish_request(&first, &target) };
    driver.call(publish).assert_fails(Code::AlreadyExists, "already has");
    driver.call(proto::NodeUnstageVolumeRequest { volume_id, ..driver.unstage_request(&first) })?;

    assert!(is_bare(&target)?);
    assert_eq!(driver.mounts()?, mounts);
    sandbox.expect_loop_devices(loop_devices)
}

test_each_store!(an_early_unstage_leaves_the_other_allocation_working, and Xfs, Btrfs);
fn an_early_unstage_leaves_the_other_allocation_working(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let mut driver = sandbox.driver().start()?;
    let (volume, _) = driver.mounted("data", kind)?;
    let staying = driver.publish(&volume, "staying")?;
    driver.restart()?;

    driver.unmount(&volume)?;

    expect_payload(&staying, "data")?;
    write_payload(&staying, "after the unstage")?;
    driver.delete(&volume).assert_fails(Code::FailedPrecondition, "still in use");

    // A second loop device on the same image would be a second, uncoordinated writer.
    expect_payload(&driver.mount(&volume)?, "after the unstage")?;
    sandbox.expect_loop_devices(usize::from(kind.has_device()))?;
    driver.unmount(&volume)?;

    driver.unpublish(&volume, &staying)?;
    driver.expect_nothing_attached(sandbox)?;
    Ok(driver.delete(&volume)?)
}

// Nomad has one staging path for each way in which a volume is used.
test_each_store!(two_staging_paths_share_one_device);
fn two_staging_paths_share_one_device(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, writer) = driver.mounted("data", kind)?;
    let other_paths = Client::new(driver.socket(), &driver.kubelet().join("read-only"));

    let reader = other_paths.mount(&volume.clone().mode(Mode::SingleNodeReaderOnly))?;

    write_payload(&writer, "shared")?;
    expect_payload(&reader, "shared")?;
    driver.unmount(&volume)?;
    expect_payload(&reader, "shared")?;
    other_paths.unmount(&volume)?;
    driver.expect_nothing_attached(sandbox)
}

test_each_store!(unpublishing_one_of_two_pods_keeps_every_file);
fn unpublishing_one_of_two_pods_keeps_every_file(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, leaving) = driver.mounted("data", kind)?;
    let staying = driver.publish(&volume, "staying")?;

    driver.unpublish(&volume, &leaving)?;

    expect_payload(&staying, "data")?;
    assert_eq!(driver.pool_entries("rescued")?, [""; 0]);
    write_payload(&staying, "still writable")
}

test_each_store!(a_failed_unmount_loses_nothing if files);
fn a_failed_unmount_loses_nothing(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, busy) = driver.mounted("data", kind)?;
    let other = driver.publish(&volume, "other")?;
    let open_file = File::open(busy.join("payload"))?;

    let refusal = driver.unpublish(&volume, &busy).expect_err("a file is open");

    assert!(refusal.message().contains(&*busy.to_string_lossy()), "{refusal}");
    expect_payload(&busy, "data")?;
    drop(open_file);
    driver.unpublish(&volume, &busy)?;
    expect_payload(&other, "data")?;
    assert_eq!(driver.pool_entries("rescued")?, [""; 0]);
    Ok(())
}
