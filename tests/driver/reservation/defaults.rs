//! What a request gets when it says little or nothing.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::Command;

use super::*;
use crate::commands::{Outcome, stowage};

test_each_pool!(a_volume_with_no_parameters_is_a_reserved_ext4_image);
fn a_volume_with_no_parameters_is_a_reserved_ext4_image(sandbox: &Sandbox, disk: &Disk) -> Result<()> {
    let driver = driver_on(sandbox, disk).start()?;
    let free_before = disk.free()?;

    let volume = driver.create_with(NewVolume::by_default("data").size(100 * MIB))?;

    expect_reserved(&driver, &volume)?;
    assert!(free_before - disk.free()? >= 100 * MIB);
    let target = driver.mount(&volume)?;
    assert_eq!(mounts_at(&target)?[0].filesystem, "ext4");
    let total = driver.stats(&volume, &target)?.usage[0].total;
    assert!((80 * MIB..=100 * MIB).contains(&total), "{total}");
    expect_reserved(&driver, &volume)?;
    expect_reserved(&driver, &driver.create_with(raw("raw"))?)
}

#[test]
fn the_command_makes_a_reserved_image_of_1_gib() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;

        let made = stowage(&driver, ["volume", "create", "data"]).json()?;

        assert_eq!((made["type"].as_str(), made["size_bytes"].as_i64()), (Some("image"), Some(GIB)));
        expect_reserved(&driver, &Volume::with_id(&driver.list()?[0], Kind::Reserved))
    })
}

#[test]
fn the_shared_backend_keeps_directories_even_when_a_tool_fills_in_ext4() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "ext4", 512 * MIB)?;
        let driver = sandbox.driver().flags(["--backend", "shared"]).pool(disk.path()).start()?;

        for (kind, content) in [(Kind::Directory, "data"), (Kind::Ext4, "data"), (Kind::Xfs, "image")] {
            let volume = driver.create_with(NewVolume::new(&format!("{kind:?}"), kind).without_parameters())?;
            assert!(driver.volume_folder(&volume).join(content).exists(), "{kind:?} has no {content}");
        }
        Ok(())
    })
}

test_each_pool!(a_volume_of_10_mib_is_full_at_its_size_and_spares_its_neighbour);
fn a_volume_of_10_mib_is_full_at_its_size_and_spares_its_neighbour(sandbox: &Sandbox, disk: &Disk) -> Result<()> {
    let driver = driver_on(sandbox, disk).start()?;
    let neighbour = driver.mount(&driver.create_with(NewVolume::by_default("neighbour"))?)?;
    write_payload(&neighbour, "before")?;
    let greedy = driver.mount(&driver.create_with(NewVolume::by_default("greedy").size(10 * MIB))?)?;
    let free_before = disk.free()?;

    let written = write_until_full(&greedy.join("endless"))?;

    assert!((5 * MIB..=10 * MIB).contains(&written), "{written}");
    assert!(free_before - disk.free()? < MIB);
    expect_payload(&neighbour, "before")?;
    write_bulk(&neighbour.join("bulk"), 20)
}

test_each_kind!(a_filesystem_that_is_named_with_no_type_is_what_the_workload_gets: Ext4, Xfs, Btrfs);
fn a_filesystem_that_is_named_with_no_type_is_what_the_workload_gets(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let volume = driver.create_with(NewVolume::new("data", kind).without_parameters())?;

    let target = driver.mount(&volume)?;

    assert_eq!(mounts_at(&target)?[0].filesystem, kind.fs_type());
    assert!(visible_size(&target)? <= kind.small_size());
    expect_reserved(&driver, &volume)
}

test_each_store!(anyone_can_write_in_a_new_volume_unless_it_has_an_owner_or_a_mode if files, and Xfs, Btrfs);
fn anyone_can_write_in_a_new_volume_unless_it_has_an_owner_or_a_mode(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let as_stranger = |target: &Path| run(Command::new("touch").arg(target.join("file")).uid(1234).gid(1234));
    let volume = driver.create("open", kind)?;
    let target = driver.mount(&volume)?;

    assert_eq!(cmd!("stat", "--format=%a %u:%g", target)?, "777 0:0");
    as_stranger(&target)?;

    // What the workload makes of its root is kept.
    cmd!("chmod", "700", target)?;
    driver.unmount(&volume)?;
    assert_eq!(cmd!("stat", "--format=%a", driver.mount(&volume)?)?, "700");

    for (name, value) in [("uid", "999"), ("gid", "999"), ("mode", "0755")] {
        let target = driver.mount(&driver.create_with(NewVolume::new(name, kind).parameter(name, value))?)?;
        assert!(as_stranger(&target).is_err(), "anyone can write in spite of {name}");
    }
    Ok(())
}

#[test]
fn format_options_give_small_files_enough_inodes_to_fill_the_volume() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let files_that_fit = |name, options| -> Result<i64> {
            let new = NewVolume::by_default(name).parameter("fsFormatOptions", options);
            let target = driver.mount(&driver.create_with(new)?)?;
            for count in 0.. {
                match File::create(target.join(count.to_string())).and_then(|mut file| file.write_all(&[1; 4096])) {
                    Err(error) if error.kind() == ErrorKind::StorageFull => return Ok(count),
                    other => other?,
                }
            }
            bail!("the volume has no end")
        };

        let (few, many) = (files_that_fit("few", "-i 65536")?, files_that_fit("many", "-i 4096")?);

        assert!(few <= 512 && many * 4096 > 20 * MIB, "{few} and {many}");
        Ok(())
    })
}

#[test]
fn format_options_outlast_a_restart_and_are_part_of_what_a_repeat_must_match() -> Result<()> {
    sandbox(|sandbox| {
        let mut driver = sandbox.driver().start()?;
        let new = NewVolume::by_default("data").parameter("fsFormatOptions", "-L Mine");
        let volume = driver.create_with(new.clone())?;

        driver.restart()?;

        assert_eq!(driver.create_with(new.clone())?, volume);
        driver.create_with(new.parameter("fsFormatOptions", "-L Other")).assert_fails(Code::AlreadyExists, "data");
        driver.mount(&volume)?;
        driver.unmount(&volume)?;
        assert_eq!(cmd!("e2label", driver.image(&volume))?, "Mine");
        Ok(())
    })
}

#[test]
fn format_options_that_cannot_work_are_refused_by_name() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;

        let directory = NewVolume::new("data", Kind::Directory).parameter("fsFormatOptions", "-i 4096");
        driver.create_with(directory).assert_fails(Code::InvalidArgument, "fsFormatOptions");
        assert!(driver.pool_entries("volumes")?.is_empty());

        let volume = driver.create_with(NewVolume::by_default("data").parameter("fsFormatOptions", "-i many"))?;
        let refusal = driver.stage(&volume).expect_err("mkfs takes a number");
        assert!(refusal.message().contains("many"), "{refusal}");
        driver.expect_nothing_attached(sandbox)
    })
}
