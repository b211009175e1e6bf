//! Bad requests and bad pools get the right code and a useful message, and nothing is created or lost.

use std::fs;
use std::path::Path;

use crate::harness::proto::*;
use crate::harness::{Volume, *};

/// The path, size and modification time of everything under `folder`.
fn listing(folder: &Path) -> Result<String> {
    cmd!("find", folder, "!", "-name", "driver.log", "-printf", r"%p %s %T@\n")
}

fn expect_empty_pool(driver: &Driver) -> Result<()> {
    for folder in ["volumes", "snapshots", "tmp"] {
        assert_eq!(driver.pool_entries(folder)?, [""; 0], "in {folder}");
    }
    Ok(())
}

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

#[test]
fn impossible_sizes_are_refused() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        for kind in Kind::ALL {
            let volume = driver.create("data", kind)?;
            for (required_bytes, limit_bytes, allowed) in [
                (-1, 0, &[Code::InvalidArgument][..]),
                (0, -1, &[Code::InvalidArgument]),
                (i64::MIN, i64::MIN, &[Code::InvalidArgument]),
                (2 * GIB, GIB, &[Code::InvalidArgument]),
                (1 << 60, 0, &[Code::ResourceExhausted, Code::OutOfRange]),
                (i64::MAX, 0, &[Code::ResourceExhausted, Code::OutOfRange]),
                (i64::MAX, i64::MAX, &[Code::ResourceExhausted, Code::OutOfRange]),
            ] {
                let create = driver.create_with(NewVolume::new("new", kind).range(required_bytes, limit_bytes));
                let expand = driver.call(ControllerExpandVolumeRequest {
                    volume_id: volume.id.clone(),
                    capacity_range: Some(CapacityRange { required_bytes, limit_bytes }),
                    ..Default::default()
                });
                for error in [create.err(), expand.err()] {
                    let refused = error.as_ref().is_some_and(|status| allowed.contains(&status.code()));
                    assert!(refused, "{kind:?} of {required_bytes} to {limit_bytes}: {error:?}");
                }
            }
            assert_eq!(driver.get(&volume)?.volume.as_ref(), Some(&volume.created));
            driver.delete(&volume)?;
        }
        for (kind, required, limit) in [(Kind::Xfs, MIB, 100 * MIB), (Kind::Ext4, 0, MIB), (Kind::Block, 4097, 4098)] {
            driver
                .create_with(NewVolume::new("new", kind).range(required, limit))
                .assert_fails(Code::OutOfRange, "limit");
        }
        expect_empty_pool(&driver)
    })
}

#[test]
fn sizes_default_and_round_up_within_their_limit() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        for (kind, required, limit, expected) in [
            (Kind::Directory, 0, 0, GIB),
            (Kind::Directory, 0, i64::MAX, GIB),
            (Kind::Directory, 0, MIB, MIB),
            (Kind::Directory, 12345, 0, 12345),
            (Kind::Block, MIB + 1, 0, MIB + 4096),
            (Kind::Block, 0, MIB + 1, MIB),
            (Kind::Ext4, 1, 0, 8 * MIB),
            (Kind::Btrfs, 1, 0, 128 * MIB),
            (Kind::Xfs, 1, 0, 300 * MIB),
        ] {
            let volume = driver.create_with(NewVolume::new("data", kind).range(required, limit))?;
            assert_eq!(volume.created.capacity_bytes, expected, "{kind:?} of {required} to {limit}");
            write_payload(&driver.mount(&volume)?, "fits")?;
            driver.unmount(&volume)?;
            driver.delete(&volume)?;
        }
        Ok(())
    })
}

#[test]
fn bad_parameters_are_refused_by_name() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let new = || NewVolume::new("data", Kind::Directory);
        for (name, value) in [
            ("tpye", "image"),
            ("path", "../../outside"),
            ("type", "../image"),
            ("uid", "-1"),
            ("uid", "4294967295"),
            ("gid", "staff"),
            ("mode", "0799"),
            ("mode", "17777"),
            ("preallocate", "perhaps"),
        ] {
            driver.create_with(new().parameter(name, value)).assert_fails(Code::InvalidArgument, name);
        }
        let preallocated = new().parameter("type", "directory").parameter("preallocate", "true");
        driver.create_with(preallocated).assert_fails(Code::InvalidArgument, "type=image");
        let contradiction = new().parameter("uid", "1").parameter("UID", "2");
        driver.create_with(contradiction).assert_fails(Code::InvalidArgument, "");
        driver.create_with(new().mode(Mode::MultiNodeMultiWriter)).assert_fails(Code::InvalidArgument, "node");
        expect_empty_pool(&driver)?;

        let mut snapshot = snapshot_request("copy", &driver.create_with(new())?);
        snapshot.parameters.insert("allowTron".into(), "true".into());
        driver.call(snapshot).assert_fails(Code::InvalidArgument, "allowTron");
        Ok(())
    })
}

#[test]
fn parameters_work_as_people_and_orchestrators_write_them() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let written = [(" Type", "IMAGE\r\n"), ("UID", " 12 "), ("mode", "750"), ("csi.storage.k8s.io/pvc/name", "db")];
        let new = NewVolume::new("data", Kind::Directory);
        let volume = driver.create_with(written.iter().fold(new, |new, (name, value)| new.parameter(name, value)))?;

        assert!(driver.image(&volume).is_file());
        assert_eq!(cmd!("stat", "--format=%u %a", driver.mount(&volume)?)?, "12 750");
        Ok(())
    })
}

#[test]
fn a_full_pool_refuses_more_and_can_still_be_emptied() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "ext4", 32 * MIB)?;
        let mut driver = sandbox.driver().pool(disk.path()).start()?;
        let new = |name, size| NewVolume::new(name, Kind::Directory).size(size);
        driver.create_with(new("large", 64 * MIB)).assert_fails(Code::ResourceExhausted, "free");
        let volume = driver.create_with(new("data", MIB))?;
        let target = driver.mount(&volume)?;

        fs::write(target.join("most"), vec![1; 18 << 20])?;
        driver.snapshot("copy", &volume).assert_fails(Code::ResourceExhausted, "free");
        driver.create_with(new("copy", MIB).cloning(&volume)).assert_fails(Code::ResourceExhausted, "free");
        assert!(driver.pool_entries("tmp")?.is_empty() && driver.pool_entries("snapshots")?.is_empty());

        assert!(fs::write(target.join("rest"), vec![1; 18 << 20]).is_err());
        cmd!("sync", "--file-system", target)?;
        while fs::write(target.join(fastrand::u64(..).to_string()), "crumb").is_ok() {}
        driver.restart()?;
        driver.create_with(new("small", 1)).assert_fails(Code::ResourceExhausted, "free");
        assert_eq!(driver.create_with(new("data", MIB))?, volume);

        driver.unmount(&volume)?;
        driver.delete(&volume)?;
        expect_empty_pool(&driver)?;
        driver.create_with(new("small", MIB))?;
        Ok(())
    })
}

/// Every call that needs the pool fails with `cause`, and `folder` stays as it is.
fn expect_unusable_pool(driver: &Driver, volume: &Volume, folder: &Path, cause: &str) -> Result<()> {
    let before = listing(folder)?;
    for reply in [
        driver.probe().map(drop),
        driver.create("new", Kind::Directory).map(drop),
        driver.list().map(drop),
        driver.call(GetCapacityRequest::default()).map(drop),
        driver.snapshot("new", volume).map(drop),
        driver.expand(volume, 64 * MIB).map(drop),
        driver.delete(volume),
        driver.stage(volume),
        driver.publish(volume, "late").map(drop),
    ] {
        reply.assert_fails(Code::FailedPrecondition, cause);
    }
    assert_eq!(listing(folder)?, before);
    Ok(())
}

fn nothing_is_written_where_the_disk_was(sandbox: &Sandbox, pool_on_disk: &str) -> Result<()> {
    let disk = sandbox.disk("disk", "ext4", 128 * MIB)?;
    let mut driver = sandbox.driver().pool(disk.path().join(pool_on_disk)).start()?;
    let volume = driver.create("data", Kind::Directory)?;
    write_payload(&driver.mount(&volume)?, "kept")?;

    disk.unmount()?;
    expect_unusable_pool(&driver, &volume, disk.path(), "mount")?;
    driver.restart()?;
    expect_unusable_pool(&driver, &volume, disk.path(), "mount")?;
    driver.unpublish(&volume, &driver.target(&volume, "pod"))?;
    assert_eq!(fs::read_dir(disk.path())?.count(), 0);

    disk.mount()?;
    driver.probe()?;
    expect_payload(&driver.mount(&volume)?, "kept")
}

#[test]
fn an_unmounted_pool_is_refused_until_it_is_back() -> Result<()> {
    sandbox(|sandbox| nothing_is_written_where_the_disk_was(sandbox, ""))
}

#[test]
fn a_pool_in_a_folder_of_an_unmounted_disk_is_refused_until_it_is_back() -> Result<()> {
    sandbox(|sandbox| nothing_is_written_where_the_disk_was(sandbox, "stowage/pool"))
}

#[test]
fn an_operator_can_start_afresh_after_losing_the_disk() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "tmpfs", 64 * MIB)?;
        let mut driver = sandbox.driver().pool(disk.path()).start()?;
        driver.create("lost", Kind::Directory)?;
        disk.unmount()?;
        driver.restart()?;
        driver.probe().assert_fails(Code::FailedPrecondition, "start-afresh");

        fs::write(disk.path().join("start-afresh"), "")?;
        driver.restart()?;

        let volume = driver.create("new", Kind::Directory)?;
        driver.restart()?;
        assert_eq!(driver.list()?, [volume.id]);
        Ok(())
    })
}

#[test]
fn a_pool_of_a_newer_format_is_left_alone() -> Result<()> {
    sandbox(|sandbox| {
        let mut driver = sandbox.driver().start()?;
        let volume = driver.create("data", Kind::Directory)?;
        driver.kill()?;
        fs::write(driver.pool().join("pool.json"), r#"{"format": 999, "layout": "unheard of"}"#)?;
        fs::write(driver.pool().join("tmp/precious"), "")?;
        let before = listing(driver.pool())?;

        driver.restart()?;

        expect_unusable_pool(&driver, &volume, driver.pool(), "999")?;
        assert_eq!(listing(driver.pool())?, before);
        Ok(())
    })
}

#[test]
fn the_pool_of_another_node_is_left_alone() -> Result<()> {
    sandbox(|sandbox| {
        let mut driver = sandbox.driver().start()?;
        let key = driver.create("data", Kind::Directory)?.key().to_owned();
        driver.kill()?;

        let renamed = driver.settings().node_id("node-b").start()?;

        let volume = Volume::with_id(&format!("{key}@node-b"), Kind::Directory);
        expect_unusable_pool(&renamed, &volume, renamed.pool(), "node-a")
    })
}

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
