//! Sizes and parameters.

use super::expect_empty_pool;
use crate::harness::proto::*;
use crate::harness::*;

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
        for (kind, fix) in [(Kind::Directory, "type=image"), (Kind::Block, "a filesystem")] {
            let for_many = NewVolume::new("data", kind).mode(Mode::MultiNodeMultiWriter);
            driver.create_with(for_many).assert_fails(Code::InvalidArgument, fix);
        }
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
        let written = [
            (" Type", "IMAGE\r\n"),
            ("UID", " 12 "),
            ("mode", "750"),
            ("preAllocate", " No"),
            ("csi.storage.k8s.io/pvc/name", "db"),
        ];
        let new = NewVolume::by_default("data");
        let volume = driver.create_with(written.iter().fold(new, |new, (name, value)| new.parameter(name, value)))?;

        assert_eq!(allocated_bytes(&driver.image(&volume))?, 0);
        assert_eq!(cmd!("stat", "--format=%u %a", driver.mount(&volume)?)?, "12 750");
        Ok(())
    })
}
