//! Mounting: refused promotion, and devices that must never be formatted.

use std::fs;
use std::os::unix::fs::FileExt;

use serde_json::json;

use super::cluster::*;
use crate::harness::*;

test_each_kind!(a_refused_promotion_fails_with_its_reason_and_never_mounts_read_only: Ext4, Xfs, Block);
fn a_refused_promotion_fails_with_its_reason_and_never_mounts_read_only(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let cluster = Cluster::start(sandbox)?;
    let (first, second) = (cluster.driver("n1")?, cluster.driver("n2")?);
    let volume = first.filled(wish("data", kind))?;
    let request = second.prepare(&volume, "pod")?;
    let target = first.bring_up(&volume)?;
    let user = fs::File::options().read(true).write(kind == Kind::Block).open(target)?;
    assert_eq!(cluster.resource(&volume)?["primaries"], json!(["n1"]));

    second.call(request.clone()).assert_fails(Code::FailedPrecondition, "cannot make this node primary");
    drop(user);
    first.take_down(&volume)?;
    cluster.node("n2", "partition")?;
    second.call(request.clone()).assert_fails(Code::FailedPrecondition, "quorum");

    assert_eq!(second.mounts()?, []);
    cluster.node("n2", "up")?;
    second.call(request)?;
    expect_payload(&second.target(&volume, "pod"), "data")
}

#[test]
fn a_device_that_is_missing_or_unreadable_is_never_formatted() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let volume = driver.filled(wish("data", Kind::Ext4))?;
        let (request, mkfs) = (driver.prepare(&volume, "pod")?, driver.fail_tool("mkfs.ext4")?);

        cluster.inject("GET .*/volumes/.*", json!({"code": 304}))?;
        driver.call(request.clone()).assert_fails(Code::Unavailable, "no device");
        cluster.node("n1", "down")?;
        assert!(driver.call(request).is_err());
        cluster.node("n1", "up")?;

        assert_eq!(mkfs.calls()?, 0);
        driver.expect_content(&volume, "data")
    })
}

#[test]
fn a_filesystem_that_has_lost_its_signature_is_never_formatted() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let volume = driver.filled(wish("data", Kind::Ext4))?;
        let device = cluster.device(&volume, "n1")?;
        fs::File::options().write(true).open(&device)?.write_all_at(&[0; 4096], 0)?;
        let before = fs::read(&device)?;

        assert!(driver.bring_up(&volume).is_err());

        assert!(fs::read(&device)? == before && driver.mounts()?.is_empty());
        Ok(())
    })
}

#[test]
fn two_pods_share_a_volume_and_one_leaving_loses_nothing() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let volume = driver.filled(wish("data", Kind::Ext4).mode(Mode::SingleNodeMultiWriter))?;
        let (staying, leaving) = (driver.bring_up(&volume)?, driver.target(&volume, "other"));
        for _ in 0..10 {
            driver.call(driver.prepare(&volume, "other")?)?;
        }
        assert_eq!(mounts_at(&leaving)?.len(), 1);

        driver.unpublish(&volume, &leaving)?;

        assert!(!leaving.exists());
        expect_payload(&staying, "data")?;
        driver.take_down(&volume)?;
        assert_eq!(cluster.resource(&volume)?["primaries"], json!([]));
        Ok(())
    })
}

#[test]
fn an_attached_volume_mounts_and_unmounts_while_linstor_is_away() -> Result<()> {
    in_cluster(|cluster| {
        let mut driver = cluster.driver("n1")?;
        let volume = driver.filled(wish("data", Kind::Ext4).parameter("mountOpts", "noatime"))?;
        let (request, target) = (driver.prepare(&volume, "pod")?, driver.target(&volume, "pod"));
        cluster.inject(".*", json!({"status": 503, "times": -1}))?;

        driver.call(request)?;
        expect_payload(&target, "data")?;
        assert!(mounts_at(&target)?[0].has_option("noatime"));
        driver.restart()?;
        driver.unpublish(&volume, &target)?;

        assert_eq!(driver.mounts()?, []);
        Ok(())
    })
}

#[test]
fn readers_on_two_nodes_mount_without_becoming_primary() -> Result<()> {
    in_cluster(|cluster| {
        let drivers = [cluster.driver("n1")?, cluster.driver("bare")?];
        let volume = drivers[0].filled(wish("data", Kind::Ext4))?.mode(Mode::MultiNodeReaderOnly);

        for driver in &drivers {
            let target = driver.bring_up(&volume)?;
            expect_payload(&target, "data")?;
            assert!(fs::write(target.join("new"), "").is_err());
        }

        assert_eq!(cluster.resource(&volume)?["primaries"], json!([]));
        Ok(())
    })
}

#[test]
fn the_owner_and_mode_of_the_class_reach_a_filesystem_that_linstor_made() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let wish = wish("data", Kind::Ext4).parameter("uid", "70").parameter("gid", "71").parameter("mode", "0750");

        let target = driver.bring_up(&driver.create_with(wish)?)?;

        assert_eq!(cmd!("stat", "--format", "%u %g %a", target)?, "70 71 750");
        Ok(())
    })
}

#[test]
fn a_raw_volume_is_formatted_only_if_all_of_it_is_zeros() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let raw = driver.create_with(wish("data", Kind::Block).size(256 * MIB))?;
        let as_filesystem = Volume { capability: Volume::with_id("data", Kind::Ext4).capability, ..raw.clone() };
        let write = |bytes: &[u8]| {
            let device = fs::File::options().write(true).open(driver.bring_up(&raw)?)?;
            device.write_all_at(bytes, (200 << 20) + 500_000).and_then(|()| device.sync_all())?;
            drop(device);
            Ok::<_, anyhow::Error>(driver.take_down(&raw)?)
        };

        write(b"precious")?;
        driver.bring_up(&as_filesystem).assert_fails(Code::FailedPrecondition, "formatting would destroy");

        write(&[0; 8])?;
        write_payload(&driver.bring_up(&as_filesystem)?, "formatted")
    })
}

#[test]
fn a_stale_device_path_never_mounts_another_volume_while_linstor_is_away() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let (own, other) = (driver.filled(wish("data", Kind::Ext4))?, driver.filled(wish("data-2", Kind::Ext4))?);
        let mut stale = driver.prepare(&own, "pod")?;
        stale.publish_context = driver.prepare(&other, "pod")?.publish_context;
        cluster.inject(".*", json!({"status": 503, "times": -1}))?;

        driver.call(stale.clone()).assert_fails(Code::Unavailable, "is still volume data");

        assert_eq!(driver.mounts()?, []);
        cluster.heal()?;
        driver.call(stale)?;
        expect_payload(&driver.target(&own, "pod"), "data")
    })
}
