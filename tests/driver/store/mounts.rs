//! Staging and publishing: what ends up mounted where.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;

use crate::harness::proto::NodeStageVolumeRequest;
use crate::harness::*;

test_each_store!(data_outlives_its_mount_and_nothing_outlives_the_volume, and Xfs, Btrfs);
fn data_outlives_its_mount_and_nothing_outlives_the_volume(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, target) = driver.mounted("data", kind)?;

    driver.unmount(&volume)?;
    assert!(!target.exists(), "unpublish removes the target");
    assert_eq!(fs::read_dir(driver.staging(&volume))?.count(), 0, "unstage leaves its folder, empty");
    driver.expect_nothing_attached(sandbox)?;

    expect_payload(&driver.mount(&volume)?, "data")?;
    driver.unmount(&volume)?;
    driver.delete(&volume)?;
    assert_eq!(driver.pool_entries("volumes")?, [""; 0]);
    driver.expect_nothing_attached(sandbox)
}

test_each_store!(ten_publishes_make_one_mount, and Xfs, Btrfs);
fn ten_publishes_make_one_mount(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, target) = driver.mounted("data", kind)?;

    for _ in 0..10 {
        driver.mount(&volume)?;
    }

    assert_eq!(mounts_at(&target)?.len(), 1);
    assert_eq!(driver.mounts()?.len(), 2);
    driver.unpublish(&volume, &target)?;
    assert_eq!(mounts_at(&target)?, []);
    driver.unmount(&volume)?;
    driver.unmount(&volume)?;
    driver.expect_nothing_attached(sandbox)
}

test_each_store!(simultaneous_publishes_make_one_mount);
fn simultaneous_publishes_make_one_mount(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let volume = driver.create("data", kind)?;
    driver.stage(&volume)?;
    let target = driver.target(&volume, "pod");

    let calls: Vec<_> = (0..10).map(|_| driver.spawn(driver.publish_request(&volume, &target))).collect();

    calls.into_iter().try_for_each(|call| call.wait().map(drop))?;
    assert_eq!(mounts_at(&target)?.len(), 1);
    Ok(())
}

test_each_store!(a_symlinked_kubelet_folder_with_odd_characters_works);
fn a_symlinked_kubelet_folder_with_odd_characters_works(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    // The mount table escapes spaces, tabs and backslashes.
    let (link, real) = (sandbox.path("kubelet"), sandbox.folder("big disk\t\\040/kubelet é")?);
    symlink(&real, &link)?;
    let driver = sandbox.driver().kubelet(&link).start()?;
    let (volume, target) = driver.mounted("data", kind)?;

    driver.mount(&volume)?;

    assert_eq!(mounts_at(&real.join(target.strip_prefix(&link)?))?.len(), 1);
    assert_eq!(driver.mounts()?.len(), 2);
    driver.stats(&volume, &target)?;
    driver.unmount(&volume)?;
    driver.expect_nothing_attached(sandbox)?;
    expect_payload(&driver.publish(&volume, "next")?, "data")
}

test_each_store!(a_target_in_use_is_neither_taken_nor_freed_by_another_volume);
fn a_target_in_use_is_neither_taken_nor_freed_by_another_volume(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (_, target) = driver.mounted("first", kind)?;
    let (second, _) = driver.mounted("second", kind)?;

    driver.call(driver.publish_request(&second, &target)).assert_fails(Code::AlreadyExists, "already has");
    driver.unpublish(&second, &target)?;

    assert_eq!(mounts_at(&target)?.len(), 1);
    expect_payload(&target, "first")
}

test_each_store!(a_mounted_volume_cannot_be_deleted, and Btrfs);
fn a_mounted_volume_cannot_be_deleted(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, target) = driver.mounted("data", kind)?;

    driver.delete(&volume).assert_fails(Code::FailedPrecondition, "still in use");
    driver.unpublish(&volume, &target)?;
    driver.delete(&volume).assert_fails(Code::FailedPrecondition, "still in use");

    expect_payload(&driver.publish(&volume, "pod")?, "data")
}

#[test]
fn a_directory_cannot_be_staged_as_a_block_device() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let volume = driver.create("data", Kind::Directory)?;
        let volume_capability = Some(Kind::Block.capability());

        let reply = driver.call(NodeStageVolumeRequest { volume_capability, ..driver.stage_request(&volume) });

        reply.assert_fails(Code::FailedPrecondition, "block");
        driver.expect_nothing_attached(sandbox)
    })
}

test_each_kind!(writing_past_an_images_size_fails_and_spares_its_neighbour: Ext4, Block);
fn writing_past_an_images_size_fails_and_spares_its_neighbour(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let disk = sandbox.disk("disk", "tmpfs", 80 * MIB)?;
    let driver = sandbox.driver().pool(disk.path()).start()?;
    let (_, neighbour) = driver.mounted("neighbour", kind)?;
    let (greedy, target) = driver.mounted("greedy", kind)?;
    let file = if kind == Kind::Block { target } else { target.join("large") };

    let error = fs::write(file, vec![1; 100 << 20]).expect_err("more than the volume holds");
    driver.unmount(&greedy)?;

    assert_eq!(error.kind(), ErrorKind::StorageFull);
    assert_eq!(i64::try_from(fs::metadata(driver.image(&greedy))?.len())?, greedy.created.capacity_bytes);
    expect_payload(&neighbour, "neighbour")?;
    write_payload(&neighbour, "still writable")
}

#[test]
fn a_directorys_size_is_not_enforced() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let volume = driver.create_with(NewVolume::new("data", Kind::Directory).size(MIB))?;
        let file = driver.mount(&volume)?.join("large");

        fs::write(&file, vec![1; 2 << 20])?;

        assert_eq!(fs::metadata(file)?.len(), 2 << 20);
        Ok(())
    })
}

#[test]
fn a_driver_leaves_the_devices_of_another_pools_namesake_alone() -> Result<()> {
    sandbox(|sandbox| {
        let elsewhere = sandbox.node("elsewhere").wrapper(["unshare", "--mount"]).start()?;
        let driver = sandbox.driver().start()?;
        let (volume, _) = driver.mounted("data", Kind::Block)?;
        let reader = driver.publish_read_only(&volume, "reader")?;

        let namesake = elsewhere.create("data", Kind::Block)?;
        elsewhere.stage(&namesake)?;
        elsewhere.unstage(&namesake)?;
        elsewhere.delete(&namesake)?;

        expect_payload(&reader, "data")?;
        sandbox.expect_loop_devices(2)
    })
}

#[test]
fn a_filesystem_and_its_raw_device_are_never_served_together() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (volume, target) = driver.mounted("data", Kind::Ext4)?;
        let other_paths = Client::new(driver.socket(), &driver.kubelet().join("raw"));

        other_paths
            .stage(&Volume::with_id(&volume.id, Kind::Block))
            .assert_fails(Code::FailedPrecondition, "still in use");

        assert_eq!(driver.mounts()?.len(), 2);
        expect_payload(&target, "data")
    })
}

/// Device numbers are freed and taken again all the time, so one that was looked up may be another's by now.
#[test]
fn volumes_that_are_mounted_and_unmounted_at_once_never_swap_devices() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let cycle = |name: String, kind| -> Result<()> {
            let (volume, _) = driver.mounted(&name, kind)?;
            for _ in 0..10 {
                driver.unmount(&volume)?;
                driver.stage(&volume)?;
                expect_payload(&driver.publish_read_only(&volume, "pod")?, &name)?;
            }
            Ok(driver.unmount(&volume)?)
        };

        std::thread::scope(|scope| {
            let kinds = [Kind::Ext4, Kind::Block].repeat(3).into_iter().enumerate();
            let users: Vec<_> = kinds.map(|(n, kind)| scope.spawn(move || cycle(format!("data-{n}"), kind))).collect();
            users.into_iter().try_for_each(|user| user.join().expect("no panic"))
        })?;

        driver.expect_nothing_attached(sandbox)
    })
}
