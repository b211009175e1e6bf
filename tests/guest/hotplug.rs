//! Finding a Hetzner volume's disk as disks come, go and grow.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::thread::sleep;
use std::time::Duration;

use crate::harness::proto::NodePublishVolumeRequest;
use crate::harness::*;
use crate::server::{CloudVolume, SIZE, any_device_has, on_server};

#[test]
fn a_disk_that_arrives_after_the_call_began_is_mounted_with_its_data() -> Result<()> {
    on_server(|driver, _| {
        let late = CloudVolume::attached(Kind::Ext4)?;
        late.fill(driver, "kept")?;
        late.detach()?;

        let call = driver.spawn(late.request(driver, "pod"));
        sleep(Duration::from_secs(1));
        assert!(!call.is_finished());
        late.attach()?;

        call.wait()?;
        expect_payload(&driver.target(&late.volume, "pod"), "kept")
    })
}

#[test]
fn a_link_to_another_volumes_disk_gets_that_disk_neither_mounted_nor_formatted() -> Result<()> {
    on_server(|driver, _| {
        let (wanted, other) = (CloudVolume::detached(Kind::Ext4)?, CloudVolume::attached(Kind::Ext4)?);
        wanted.link_to(&other.disk.path()?)?;

        wanted.publish(driver, "pod").assert_fails(Code::Unavailable, &other.volume.id);
        assert_eq!(driver.mounts()?, []);

        let own_disk = wanted.disk.attach()?;
        let target = wanted.publish(driver, "pod")?;
        assert_eq!(mounts_at(&target)?[0].source, own_disk.display().to_string());
        assert_eq!(other.disk.bytes_written()?, 0);
        assert_ne!(wanted.disk.bytes_written()?, 0);

        driver.unpublish(&other.volume, &target)?;
        assert_eq!(mounts_at(&target)?.len(), 1, "a call about the other volume unmounted this one");
        Ok(())
    })
}

#[test]
fn a_disk_with_no_link_and_no_device_path_is_found_by_its_serial_number() -> Result<()> {
    on_server(|driver, _| {
        let (_neighbour, bare) = (CloudVolume::attached(Kind::Ext4)?, CloudVolume::detached(Kind::Ext4)?);
        let device = bare.disk.attach()?;

        driver.call(NodePublishVolumeRequest { publish_context: [].into(), ..bare.request(driver, "pod") })?;

        assert_eq!(driver.mounts()?[0].source, device.display().to_string());
        bare.unpublish(driver, "pod")?;
        assert_eq!(driver.mounts()?, []);
        Ok(())
    })
}

#[test]
fn a_disk_that_holds_data_of_no_known_format_is_not_formatted() -> Result<()> {
    on_server(|driver, _| {
        let used = CloudVolume::attached(Kind::Ext4)?;
        let device = File::options().write(true).open(used.disk.path()?)?;
        device.write_all_at(b"a database's own format", SIZE as u64 / 2)?;
        device.sync_all()?;
        let written = used.disk.bytes_written()?;

        used.publish(driver, "pod").assert_fails(Code::FailedPrecondition, "holds data");

        assert_eq!(used.disk.bytes_written()?, written);
        Ok(())
    })
}

#[test]
fn a_disk_detached_while_mounted_is_reported_and_can_be_unpublished() -> Result<()> {
    on_server(|driver, _| {
        for kind in [Kind::Ext4, Kind::Xfs] {
            let lost = CloudVolume::attached(kind)?;
            let target = lost.publish(driver, "pod")?;
            let is_abnormal =
                || driver.stats(&lost.volume, &target).map(|it| it.volume_condition.map(|it| it.abnormal));
            write_payload(&target, "kept")?;
            assert_eq!(is_abnormal()?, Some(false));

            lost.detach()?;
            let reported = is_abnormal()?;
            assert!(write_payload(&target, "lost").is_err());
            lost.unpublish(driver, "pod")?;

            assert!(!target.exists());
            lost.attach()?;
            expect_payload(&lost.publish(driver, "pod")?, "kept")?;
            assert_eq!(reported, Some(true));
        }
        Ok(())
    })
}

#[test]
fn a_detached_block_volume_is_unpublished_though_another_disk_has_taken_its_name() -> Result<()> {
    on_server(|driver, _| {
        let lost = CloudVolume::attached(Kind::Block)?;
        let (target, name) = (lost.publish(driver, "pod")?, lost.disk.path()?);
        lost.detach()?;
        let successor = CloudVolume::attached(Kind::Block)?;
        assert_eq!(successor.disk.path()?, name);

        lost.unpublish(driver, "pod")?;

        assert!(!target.exists(), "the target still leads to a disk, and now to another volume's");
        Ok(())
    })
}

#[test]
fn a_detached_read_only_block_volume_leaves_no_loop_device() -> Result<()> {
    on_server(|driver, _| {
        let lost = CloudVolume::attached(Kind::Block)?;
        let device = lost.disk.path()?.display().to_string();
        let has_view = || any_device_has("loop/backing_file", |file| file.starts_with(&device));
        let target = lost.publish_read_only(driver, "pod")?;
        assert!(has_view()?);

        lost.detach()?;
        lost.unpublish(driver, "pod")?;

        assert!(!target.exists());
        assert!(!has_view()?);
        Ok(())
    })
}

#[test]
fn a_mounted_ext4_grows_with_its_disk() -> Result<()> {
    on_server(|driver, _| {
        let growing = CloudVolume::attached(Kind::Ext4)?;
        let target = growing.publish(driver, "pod")?;
        write_payload(&target, "kept")?;
        driver.node_expand(&growing.volume, &target, 3 * SIZE).assert_fails(Code::OutOfRange, "");

        growing.disk.resize(3 * SIZE)?;
        for _ in 0..2 {
            assert_eq!(driver.node_expand(&growing.volume, &target, 3 * SIZE)?.capacity_bytes, 3 * SIZE);
        }

        assert!(visible_size(&target)? > 3 * SIZE / 10 * 9);
        expect_payload(&target, "kept")?;
        growing.unpublish(driver, "pod")?;
        check_filesystem(&growing.disk.path()?, Kind::Ext4)
    })
}
