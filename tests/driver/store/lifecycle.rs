//! A volume in the pool, from its creation to its deletion.

use std::fs;
use std::os::unix::fs::symlink;

use crate::harness::*;

fn an_answered_create_is_repeatable_and_deletion_leaves_nothing(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let mut driver = sandbox.driver().start()?;
    let volume = driver.create("data", kind)?;
    assert_eq!(volume.created.capacity_bytes, kind.small_size());
    assert_eq!(volume.created.accessible_topology, [node_topology("node-a")]);

    driver.restart()?;

    assert_eq!(driver.create("data", kind)?, volume);
    let found = driver.get(&volume)?;
    assert_eq!(found.volume.as_ref(), Some(&volume.created));
    assert!(!found.status.and_then(|status| status.volume_condition).context("no condition")?.abnormal);
    assert_eq!(driver.list()?, [volume.id.as_str()]);

    driver.delete(&volume)?;
    driver.delete(&volume)?;
    driver.get(&volume).assert_fails(Code::NotFound, &volume.id);
    assert!(driver.pool_entries("volumes")?.is_empty() && driver.pool_entries("tmp")?.is_empty());
    Ok(())
}
test_each_store!(an_answered_create_is_repeatable_and_deletion_leaves_nothing);

fn expansion_lasts_and_never_shrinks(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let mut driver = sandbox.driver().start()?;
    let volume = driver.create("data", kind)?;
    let grown = driver.expand(&volume, 64 * MIB)?;
    assert_eq!((grown.capacity_bytes, grown.node_expansion_required), (64 * MIB, kind.has_device()));

    driver.restart()?;

    assert_eq!(driver.expand(&volume, 64 * MIB)?, grown);
    assert_eq!(driver.expand(&volume, 16 * MIB)?.capacity_bytes, 64 * MIB);
    assert_eq!(driver.get(&volume)?.volume.context("no volume")?.capacity_bytes, 64 * MIB);
    if kind.store() == "image" {
        let image = driver.image(&volume);
        let expected = if kind.is_reserved() { 64 * MIB..65 * MIB } else { 0..1 };
        assert_eq!(fs::metadata(&image)?.len(), 64 << 20);
        assert!(expected.contains(&allocated_bytes(&image)?), "{:?}", fs::metadata(image));
    }
    Ok(())
}
test_each_store!(expansion_lasts_and_never_shrinks);

test_each_store!(damage_to_an_unmounted_volume_is_reported_until_its_data_is_back);
fn damage_to_an_unmounted_volume_is_reported_until_its_data_is_back(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, _) = driver.mounted("data", kind)?;
    driver.unmount(&volume)?;
    let (content, aside) = (driver.content(&volume), sandbox.path("aside"));
    let condition = || driver.get(&volume)?.status.and_then(|status| status.volume_condition).context("no condition");

    fs::rename(&content, &aside)?;
    assert!(condition()?.abnormal, "the data is missing");
    driver.stage(&volume).assert_fails(Code::DataLoss, "");
    symlink(&aside, &content)?;
    assert!(condition()?.abnormal, "the data is the wrong kind of file");

    fs::remove_file(&content)?;
    fs::rename(&aside, &content)?;
    assert!(!condition()?.abnormal);
    expect_payload(&driver.mount(&volume)?, "data")
}

test_each_store!(deleting_a_volume_and_its_copies_leaves_nothing);
fn deleting_a_volume_and_its_copies_leaves_nothing(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (source, _) = driver.mounted("data", kind)?;
    driver.unmount(&source)?;
    let snapshot = driver.snapshot("copy", &source)?;
    let restored = driver.create_with(NewVolume::new("restored", kind).restoring(&snapshot))?;
    let clone = driver.create_with(NewVolume::new("clone", kind).cloning(&source))?;

    driver.delete_snapshot(&snapshot)?;
    [source, restored, clone].iter().try_for_each(|volume| driver.delete(volume))?;

    for folder in ["volumes", "snapshots", "tmp"] {
        assert_eq!(driver.pool_entries(folder)?, [""; 0], "{folder}");
    }
    driver.expect_nothing_attached(sandbox)
}
