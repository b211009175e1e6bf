//! Names and ids.

use super::{expect_empty_pool, listing};
use crate::harness::proto::*;
use crate::harness::{Volume, *};

#[test]
fn names_that_look_like_paths_are_only_names() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let outside = sandbox.folder("outside")?;
        write_payload(&outside, "kept")?;
        let before = listing(&outside)?;
        let (absolute, longest) = (outside.display().to_string(), "x".repeat(128));
        let names = ["..", ".", "/", "../../../outside", &absolute, "a/b", "-rf", "a\tb", "数据 🗄", "a", "A", &longest];

        let volumes = names.iter().map(|name| driver.create(name, Kind::Directory)).collect::<Reply<Vec<_>>>()?;
        assert_eq!(driver.pool_entries("volumes")?.len(), names.len());
        for (name, volume) in names.iter().zip(&volumes) {
            assert!(volume.id.len() <= 128);
            driver.delete_snapshot(&driver.snapshot(name, volume)?)?;
            driver.delete(volume)?;
        }

        assert_eq!(listing(&outside)?, before);
        expect_empty_pool(&driver)
    })
}

#[test]
fn names_that_the_specification_bans_are_refused() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let source = driver.create("source", Kind::Directory)?;
        for name in ["", "a\0b", "a\u{1b}b", "a\u{7f}", "a\u{9f}", &"x".repeat(129), &"é".repeat(65)] {
            driver.create(name, Kind::Directory).assert_fails(Code::InvalidArgument, "name");
            driver.snapshot(name, &source).assert_fails(Code::InvalidArgument, "name");
        }
        driver.delete(&source)?;
        expect_empty_pool(&driver)
    })
}

/// The outcomes of the calls that need `id` to exist, and of those that remove it.
fn codes_for_id(driver: &Driver, id: &str) -> (Vec<Code>, Vec<Code>) {
    let volume = Volume::with_id(id, Kind::Directory);
    let snapshot = Snapshot { snapshot_id: id.into(), ..Default::default() };
    let new = || NewVolume::new("copy", Kind::Directory);
    let validate = ValidateVolumeCapabilitiesRequest {
        volume_id: id.into(),
        volume_capabilities: vec![volume.capability.clone()],
        ..Default::default()
    };
    let needing = vec![
        driver.get(&volume).err(),
        driver.expand(&volume, GIB).err(),
        driver.call(validate).err(),
        driver.snapshot("copy", &volume).err(),
        driver.call(GetSnapshotRequest { snapshot_id: id.into(), ..Default::default() }).err(),
        driver.create_with(new().cloning(&volume)).err(),
        driver.create_with(new().restoring(&snapshot)).err(),
        driver.stage(&volume).err(),
        driver.publish(&volume, "pod").err(),
    ];
    let removing =
        vec![driver.delete(&volume).err(), driver.delete_snapshot(&snapshot).err(), driver.unmount(&volume).err()];
    let codes = |errors: Vec<Option<tonic::Status>>| {
        errors.into_iter().map(|error| error.map_or(Code::Ok, |status| status.code())).collect()
    };
    (codes(needing), codes(removing))
}

#[test]
fn malformed_and_unknown_ids_touch_nothing() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let real = driver.create("data", Kind::Directory)?;
        let before = listing(&driver.pool().join("volumes"))?;

        for id in ["", "a\0b", &"x".repeat(129)] {
            let expected = (vec![Code::InvalidArgument; 9], vec![Code::InvalidArgument; 3]);
            assert_eq!(codes_for_id(&driver, id), expected, "{id:?}");
        }
        let (roundabout, unused) = (format!("../volumes/{}", real.id), format!("vol-{:032}@node-a", 0));
        for id in ["..", ".", "/", "..@node-a", "@node-a", "vol-@node-a", "数据", &roundabout, &unused] {
            assert_eq!(codes_for_id(&driver, id), (vec![Code::NotFound; 9], vec![Code::Ok; 3]), "{id:?}");
        }

        assert_eq!(listing(&driver.pool().join("volumes"))?, before);
        driver.expect_nothing_attached(sandbox)
    })
}

#[test]
fn an_id_of_another_kind_or_node_deletes_nothing() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let volume = driver.create("data", Kind::Directory)?;
        let snapshot = driver.snapshot("data", &volume)?;

        driver.delete(&Volume::with_id(&snapshot.snapshot_id, Kind::Directory))?;
        driver.delete_snapshot(&Snapshot { snapshot_id: volume.id.clone(), ..Default::default() })?;
        let elsewhere = Volume::with_id(&format!("{}@node-b", volume.key()), Kind::Directory);
        driver.delete(&elsewhere).assert_fails(Code::Unavailable, "node-b");

        assert_eq!((driver.list()?, driver.list_snapshots()?), (vec![volume.id], vec![snapshot]));
        Ok(())
    })
}
