//! Who may do what on a published volume: owners, mount flags, read-only and access modes.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use crate::harness::*;

fn write_as(uid: u32, gid: u32, target: &Path) -> Result<String> {
    run(Command::new("touch").arg(target.join(format!("by-{uid}"))).uid(uid).gid(gid))
}

fn owner_and_mode(path: &Path) -> Result<(u32, u32, u32)> {
    let metadata = fs::metadata(path)?;
    Ok((metadata.uid(), metadata.gid(), metadata.mode() & 0o7777))
}

fn owned_volume(kind: Kind) -> NewVolume {
    NewVolume::new("data", kind).parameter("uid", "1000").parameter("gid", "2000").parameter("mode", "2770")
}

test_each_store!(owner_and_mode_let_a_task_without_root_write if files, and Xfs, Btrfs);
fn owner_and_mode_let_a_task_without_root_write(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let target = driver.mount(&driver.create_with(owned_volume(kind))?)?;

    assert_eq!(owner_and_mode(&target)?, (1000, 2000, 0o2770));
    write_as(1000, 1000, &target)?;
    write_as(1001, 2000, &target)?;
    write_as(1002, 1002, &target).expect_err("neither the owner nor in the group");
    Ok(())
}

test_each_store!(an_owner_that_the_workload_changed_is_kept if files);
fn an_owner_that_the_workload_changed_is_kept(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let volume = driver.create_with(owned_volume(kind))?;
    let target = driver.mount(&volume)?;
    std::os::unix::fs::chown(&target, Some(70), Some(70))?;
    cmd!("chmod", "00700", target)?;

    driver.unmount(&volume)?;

    assert_eq!(owner_and_mode(&driver.mount(&volume)?)?, (70, 70, 0o700));
    Ok(())
}

test_each_store!(mount_flags_take_effect if files, and Xfs, Btrfs);
fn mount_flags_take_effect(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let volume = driver.create("data", kind)?.mount_flags(&["noexec,nosuid", " nodev ", "noatime"]);
    let target = driver.mount(&volume)?;
    driver.mount(&volume)?;

    let mount = mounts_at(&target)?.remove(0);
    assert!(["noexec", "nosuid", "nodev", "noatime"].iter().all(|flag| mount.has_option(flag)), "{mount:?}");
    let program = target.join("program");
    fs::write(&program, "#!/bin/sh\n")?;
    fs::set_permissions(&program, PermissionsExt::from_mode(0o755))?;
    assert_eq!(Command::new(program).status().expect_err("noexec").kind(), std::io::ErrorKind::PermissionDenied);
    Ok(())
}

test_each_store!(filesystem_flags_reach_an_image_and_are_harmless_on_a_directory if files, and Xfs);
fn filesystem_flags_reach_an_image_and_are_harmless_on_a_directory(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let disk = sandbox.disk("disk", "ext4", GIB)?;
    let driver = sandbox.driver().pool(disk.path()).start()?;
    let volume = driver.create_with(NewVolume::new("data", kind).mount_flags(&["discard,defaults"]))?;

    let target = driver.mount(&volume)?;

    write_payload(&target, "data")?;
    // The kernel drops the option where the device takes no discards.
    assert_eq!(mounts_at(&target)?[0].has_option("discard"), kind.has_device() && !kind.is_reserved());
    assert!(!mounts_at(disk.path())?[0].has_option("discard"));
    Ok(())
}

test_each_store!(an_unknown_mount_flag_is_refused_without_its_value if files, and Xfs, Btrfs);
fn an_unknown_mount_flag_is_refused_without_its_value(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let volume = driver.create("data", kind)?.mount_flags(&["password=hunter2"]);

    let refusal = driver.stage(&volume).assert_fails(Code::InvalidArgument, "password");

    assert!(!refusal.message().contains("hunter2"), "{refusal}");
    assert!(!driver.log()?.contains("hunter2"));
    driver.expect_nothing_attached(sandbox)
}

test_each_store!(a_repeat_with_other_flags_is_refused if files);
fn a_repeat_with_other_flags_is_refused(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, _) = driver.mounted("data", kind)?;
    let mounts = driver.mounts()?;
    let stricter = volume.mount_flags(&["noexec"]);

    driver.stage(&stricter).assert_fails(Code::AlreadyExists, "already has");
    driver.publish(&stricter, "pod").assert_fails(Code::AlreadyExists, "already has");

    assert_eq!(driver.mounts()?, mounts);
    Ok(())
}

test_each_store!(a_reader_cannot_write_while_a_writer_can, and Xfs, Btrfs);
fn a_reader_cannot_write_while_a_writer_can(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, writer) = driver.mounted("data", kind)?;
    let reader = driver.publish_read_only(&volume, "reader")?;
    driver.publish_read_only(&volume, "reader")?;

    write_payload(&reader, "from the reader").expect_err("read-only");
    let held_open = fs::File::open(&reader)?;
    expect_payload(&reader, "data")?;
    write_payload(&writer, "for a later reader")?;
    let later = driver.publish_read_only(&volume, "later")?;
    expect_payload(&later, "for a later reader")?;
    driver.unpublish(&volume, &later)?;
    drop(held_open);
    write_payload(&writer, "from the writer")?;
    expect_payload(&reader, "from the writer")?;
    driver.publish(&volume, "reader").assert_fails(Code::AlreadyExists, "already has");
    driver.publish_read_only(&volume, "pod").assert_fails(Code::AlreadyExists, "already has");

    driver.unmount(&volume)?;
    expect_payload(&reader, "from the writer")?;
    driver.unpublish(&volume, &reader)?;
    driver.expect_nothing_attached(sandbox)
}

test_each_store!(the_reader_only_mode_is_read_only);
fn the_reader_only_mode_is_read_only(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, _) = driver.mounted("data", kind)?;
    driver.unmount(&volume)?;

    let target = driver.mount(&volume.mode(Mode::SingleNodeReaderOnly))?;

    write_payload(&target, "changed").expect_err("read-only");
    expect_payload(&target, "data")
}

test_each_store!(the_ro_flag_holds_from_the_first_mount if files, and Xfs, Btrfs);
fn the_ro_flag_holds_from_the_first_mount(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let target = driver.mount(&driver.create_with(owned_volume(kind).mount_flags(&["ro"]))?)?;

    assert!(write_payload(&target, "data").expect_err("read-only").to_string().contains("Read-only"));
    assert_eq!(owner_and_mode(&target)?, (1000, 2000, 0o2770));
    Ok(())
}

test_each_store!(the_rw_flag_does_not_undo_a_read_only_publish if files);
fn the_rw_flag_does_not_undo_a_read_only_publish(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let volume = driver.create("data", kind)?.mount_flags(&["rw"]);
    driver.stage(&volume)?;

    write_payload(&driver.publish_read_only(&volume, "pod")?, "data").expect_err("read-only");
    Ok(())
}

test_each_store!(a_single_writer_volume_has_one_target_at_a_time);
fn a_single_writer_volume_has_one_target_at_a_time(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let mut driver = sandbox.driver().start()?;
    let volume = driver.create_with(NewVolume::new("data", kind).mode(Mode::SingleNodeSingleWriter))?;
    let first = driver.mount(&volume)?;
    driver.restart()?;

    driver.publish(&volume, "second").assert_fails(Code::FailedPrecondition, &first.to_string_lossy());
    driver.publish(&volume, "pod")?;

    driver.unpublish(&volume, &first)?;
    write_payload(&driver.publish(&volume, "second")?, "data")
}

test_each_store!(a_multi_writer_volume_is_shared_between_targets);
fn a_multi_writer_volume_is_shared_between_targets(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let volume = driver.create_with(NewVolume::new("data", kind).mode(Mode::SingleNodeMultiWriter))?;
    let (first, second) = (driver.mount(&volume)?, driver.publish(&volume, "second")?);

    for (writer, reader, label) in [(&first, &second, "there"), (&second, &first, "back")] {
        write_payload(writer, label)?;
        expect_payload(reader, label)?;
    }
    sandbox.expect_loop_devices(usize::from(kind.has_device()))
}
