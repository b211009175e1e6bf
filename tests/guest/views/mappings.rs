//! What a volume could do on a bare loop device, it can do over a mapping. One that has no mapping is still copied.

use std::fs;

use super::devices::Mapping;
use super::scene::Scene;
use super::writer::{Writer, round_in};
use crate::harness::*;

fn stowage(driver: &Driver, words: &[&str]) -> Result<String> {
    run(std::process::Command::new(STOWAGE).args(words).env("STOWAGE_ENDPOINT", driver.socket()))
}

fn a_mapped_volume_grows_and_is_measured_examined_and_exported(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    const SIZE: i64 = 48 * MIB;
    let mut scene = Scene::new(sandbox, kind)?;
    // A driver must also know a mapping that it did not make.
    scene.driver.restart()?;
    let Scene { driver, source, target, .. } = &scene;
    scene.expect_no_view()?;
    let (reader, old_size) = (driver.publish_read_only(source, "reader")?, visible_size(target)?);

    driver.expand(source, SIZE)?;
    assert_eq!(driver.node_expand(source, target, SIZE)?.capacity_bytes, SIZE);

    for path in [target, &reader] {
        let (stats, size) = (driver.stats(source, path)?, visible_size(path)?);
        assert!(size > old_size + 12 * MIB, "{path:?} grew from {old_size} to {size}");
        assert_eq!(stats.usage.first().map(|usage| usage.total), Some(size));
        assert_eq!(stats.volume_condition.map(|condition| condition.abnormal), Some(false));
    }
    assert!(write_payload(&reader, "refused").is_err());
    driver.delete(source).assert_fails(Code::FailedPrecondition, "still in use at");
    stowage(driver, &["doctor"])?;
    driver.unpublish(source, &reader)?;

    let archive = sandbox.path("source.tar").display().to_string();
    // To read files, the driver maps and mounts the volume for itself.
    let export = ["volume", "export", "source", &archive, "--format", if kind.has_files() { "files" } else { "image" }];
    assert!(stowage(driver, &export).is_err_and(|refusal| refusal.to_string().contains("in use at")));
    driver.unmount(source)?;
    stowage(driver, &export)?;
    let report = stowage(driver, &["volume", "import", "imported", &archive, "--size=48MiB", "--output=json"])?;
    let id = serde_json::from_str::<serde_json::Value>(&report)?["id"].as_str().context("no id")?.to_owned();
    assert_eq!(scene.round_in_volume(&Volume::with_id(&id, kind))?, 0);
    scene.finish()
}
test_each_kind!(a_mapped_volume_grows_and_is_measured_examined_and_exported: Ext4, Block);

#[test]
fn a_volume_that_was_mounted_with_no_mapping_is_copied_and_gains_one_at_its_next_mount() -> Result<()> {
    sandbox(|sandbox| {
        fs::create_dir_all("/dev/mapper")?;
        cmd!("mount", "-t", "tmpfs", "-o", "ro", "tmpfs", "/dev/mapper")?;
        let mut scene = Scene::new(sandbox, Kind::Ext4)?;
        cmd!("umount", "/dev/mapper")?;
        scene.driver.restart()?;
        let Scene { driver, source, target, .. } = &scene;
        let writer = Writer::start(target)?;
        let earliest = writer.round();

        driver.mount(source)?;
        let snapshot = driver.snapshot("snapshot", source)?;

        assert_eq!(Mapping::all()?, []);
        let last = writer.stop()?;
        assert!((earliest..=last).contains(&scene.round_in_snapshot(&snapshot)?));
        driver.unmount(source)?;
        assert_eq!(round_in(&driver.mount(source)?)?, last);
        scene.expect_no_view()?;
        scene.finish()
    })
}

/// Takes the kernel's snapshot targets away until it is dropped.
struct NoSnapshotModule;

impl NoSnapshotModule {
    fn unload() -> Result<Self> {
        cmd!("rmmod", "dm_snapshot").map(|_| Self)
    }
}

impl Drop for NoSnapshotModule {
    fn drop(&mut self) {
        let _ = cmd!("sh", "-c", "insmod /modules/*-dm-snapshot.ko");
    }
}

#[test]
fn a_mapped_volume_is_copied_on_a_kernel_with_no_snapshot_module() -> Result<()> {
    sandbox(|sandbox| {
        let _unloaded = NoSnapshotModule::unload()?;
        // A reserved volume would get no mapping at all.
        let scene = Scene::sparse(sandbox, Kind::Ext4)?;
        let writer = Writer::start(&scene.target)?;
        let earliest = writer.round();

        let snapshot = scene.driver.snapshot("snapshot", &scene.source)?;

        let last = writer.stop()?;
        assert!(scene.driver.log()?.contains("load the module dm_snapshot"));
        scene.expect_no_view()?;
        assert!((earliest..=last).contains(&scene.round_in_snapshot(&snapshot)?));
        scene.finish()
    })
}

/// A container's /dev may have been filled before the module was loaded.
#[test]
fn a_missing_control_device_is_made() -> Result<()> {
    sandbox(|sandbox| {
        cmd!("mount", "--mkdir", "-t", "tmpfs", "tmpfs", "/dev/mapper")?;

        let scene = Scene::new(sandbox, Kind::Block)?;

        scene.expect_no_view()?;
        scene.finish()
    })
}
