//! What a node does with an attached disk.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};

use serde_json::json;

use super::cloud::*;
use crate::harness::proto::{NodeExpandVolumeRequest, NodePublishVolumeRequest};
use crate::harness::*;

test_each_kind!(data_lands_on_the_volume_and_follows_it_to_another_server: Ext4, Xfs, Btrfs, Block);
fn data_lands_on_the_volume_and_follows_it_to_another_server(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let cloud = Cloud::start(sandbox)?;
    let (first, second) = (cloud.driver(FIRST)?, cloud.driver(SECOND)?);
    let volume = first.create_with(wish("data", kind))?;

    write_payload(&first.bring_up(&volume)?, "moves")?;
    first.take_down(&volume)?;
    expect_payload(&second.bring_up(&volume)?, "moves")?;
    second.take_down(&volume)?;

    match kind {
        Kind::Block => expect_payload(&cloud.image(&volume), "moves")?,
        _ => check_filesystem(&cloud.image(&volume), kind)?,
    }
    second.expect_nothing_attached(sandbox)
}

test_each_kind!(a_read_only_mount_reads_and_cannot_write: Ext4, Block);
fn a_read_only_mount_reads_and_cannot_write(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let cloud = Cloud::start(sandbox)?;
    let driver = cloud.driver(FIRST)?;
    let volume = driver.create_with(wish("data", kind))?;
    let writer = driver.bring_up(&volume)?;
    write_payload(&writer, "kept")?;

    let request = NodePublishVolumeRequest { readonly: true, ..driver.mount_request(&volume, "reader") };
    let reader = driver.mount_with(request)?;

    assert!(write_payload(&reader, "lost").is_err());
    expect_payload(&reader, "kept")?;
    driver.unpublish(&volume, &reader)?;
    write_payload(&writer, "still writable")?;
    driver.take_down(&volume)?;
    driver.expect_nothing_attached(sandbox)
}

test_each_kind!(a_mounted_volume_grows: Xfs, Block);
fn a_mounted_volume_grows(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let cloud = Cloud::start(sandbox)?;
    let driver = cloud.driver(FIRST)?;
    let volume = driver.create_with(wish("data", kind))?;
    let target = driver.bring_up(&volume)?;
    write_payload(&target, "kept")?;

    driver.expand(&volume, 20 * GIB)?;
    let (volume_id, volume_path) = (volume.id.clone(), target.display().to_string());
    driver.call(NodeExpandVolumeRequest { volume_id, volume_path, ..Default::default() })?;

    assert!(visible_size(&target)? > 19 * GIB);
    expect_payload(&target, "kept")
}

#[test]
fn a_volume_that_grew_while_detached_is_filled_at_its_next_mount() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let volume = driver.provision("data")?;
        write_payload(&driver.bring_up(&volume)?, "kept")?;
        driver.take_down(&volume)?;

        driver.expand(&volume, 20 * GIB)?;
        let target = driver.bring_up(&volume)?;

        assert!(visible_size(&target)? > 19 * GIB);
        expect_payload(&target, "kept")
    })
}

test_each_kind!(format_options_reach_mkfs: Ext4, Xfs);
fn format_options_reach_mkfs(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let cloud = Cloud::start(sandbox)?;
    let driver = cloud.driver(FIRST)?;
    let volume = driver.create_with(wish("data", kind).parameter("fsFormatOptions", "-L 'My $(Data)'\r\n"))?;

    driver.bring_up(&volume)?;

    assert_eq!(cmd!("blkid", "--probe", "-o", "value", "-s", "LABEL", cloud.image(&volume))?, "My $(Data)");
    Ok(())
}

#[test]
fn the_owner_and_mode_are_set_once() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let owned = wish("data", Kind::Ext4).parameter("uid", "999").parameter("gid", "998").parameter("mode", "0770");
        let volume = driver.create_with(owned)?;
        let target = driver.bring_up(&volume)?;
        let root = fs::metadata(&target)?;
        assert_eq!((root.uid(), root.gid(), root.mode() & 0o7777), (999, 998, 0o770));

        cmd!("chown", "70:70", target)?;
        driver.take_down(&volume)?;

        assert_eq!(fs::metadata(driver.bring_up(&volume)?)?.uid(), 70);
        Ok(())
    })
}

#[test]
fn a_disk_that_holds_data_is_never_formatted() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let mkfs = driver.fail_tool("mkfs.ext4")?;
        for offset in [0, 5 * GIB, 10 * GIB - 512] {
            let volume = driver.provision(&format!("data-{offset}"))?;
            File::options().write(true).open(cloud.image(&volume))?.write_all_at(b"precious", offset.try_into()?)?;
            driver.bring_up(&volume).assert_fails(Code::FailedPrecondition, "formatting would destroy");
        }

        let (xfs, _) = cloud.seed(Kind::Ext4, json!({"name": "xfs", "filesystem": "xfs"}))?;
        driver.bring_up(&xfs).assert_fails(Code::FailedPrecondition, "it holds xfs");

        let (wiped, _) = cloud.seed(Kind::Ext4, json!({"name": "wiped", "filesystem": "ext4"}))?;
        File::options().write(true).open(cloud.image(&wiped))?.write_all_at(&vec![0; 16 << 20], 0)?;
        driver.bring_up(&wiped).assert_fails(Code::FailedPrecondition, "formatting would destroy");
        assert_eq!((mkfs.calls()?, driver.mounts()?.len()), (0, 0));
        Ok(())
    })
}

#[test]
fn a_disk_that_is_missing_or_late_is_waited_for_and_keeps_its_data() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let volume = driver.provision("data")?;
        write_payload(&driver.bring_up(&volume)?, "kept")?;
        driver.take_down(&volume)?;
        let mkfs = driver.fail_tool("mkfs.ext4")?;

        driver.mount_with(driver.mount_request(&volume, "pod")).assert_fails(Code::Unavailable, "has not appeared");
        assert!(is_bare(&driver.target(&volume, "pod"))?);
        cloud.inject(ATTACH, json!({"device_delay": 1}))?;

        expect_payload(&driver.bring_up(&volume)?, "kept")?;
        assert_eq!(mkfs.calls()?, 0);
        Ok(())
    })
}

#[test]
fn a_link_to_something_that_is_no_disk_is_not_formatted() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let (volume, file) = (driver.provision("data")?, cloud.sandbox.path("file"));
        File::create(&file)?.set_len(1 << 30)?;
        symlink(&file, cloud.disks(FIRST).join(format!("by-id/scsi-0HC_Volume_{}", volume.id)))?;

        driver.mount_with(driver.mount_request(&volume, "pod")).assert_fails(Code::Unavailable, &volume.id);

        assert_eq!(fs::metadata(file)?.blocks(), 0);
        Ok(())
    })
}

#[test]
fn a_format_that_was_killed_is_done_again_even_on_another_server() -> Result<()> {
    in_cloud(|cloud| {
        let (mut first, second) = (cloud.driver(FIRST)?, cloud.driver(SECOND)?);
        let volume = first.provision("data")?;
        let publish_context = first.attach(&volume, FIRST)?.publish_context;
        let half_done = r#"for disk; do :; done; yes | head -c 1M | dd of="$disk" bs=1M seek=1 conv=fsync; hold"#;
        let mkfs = first.script_tool("mkfs.ext4", half_done)?;
        let _cut_short =
            first.spawn(NodePublishVolumeRequest { publish_context, ..first.mount_request(&volume, "pod") });
        mkfs.wait_until_held()?;
        first.kill()?;
        second.detach(&volume, FIRST)?;

        write_payload(&second.bring_up(&volume)?, "new")?;

        second.take_down(&volume)?;
        check_filesystem(&cloud.image(&volume), Kind::Ext4)?;
        expect_payload(&second.bring_up(&volume)?, "new")
    })
}

#[test]
fn a_format_that_ended_just_before_a_kill_is_not_done_again() -> Result<()> {
    in_cloud(|cloud| {
        let mut driver = cloud.driver(FIRST)?;
        let volume = driver.provision("data")?;
        let publish_context = driver.attach(&volume, FIRST)?.publish_context;
        let mkfs = driver.script_tool("mkfs.ext4", r#""$real" "$@"; hold"#)?;
        let _cut_short =
            driver.spawn(NodePublishVolumeRequest { publish_context, ..driver.mount_request(&volume, "pod") });
        mkfs.wait_until_held()?;
        driver.restart()?;
        mkfs.release()?;

        write_payload(&driver.bring_up(&volume)?, "new")?;

        assert_eq!(mkfs.calls()?, 1);
        Ok(())
    })
}

/// Between the places that are read first.
const OUT_OF_SIGHT: u64 = 90 << 20;

#[test]
fn data_at_any_offset_is_never_formatted_over() -> Result<()> {
    in_cloud(|cloud| {
        let mut driver = cloud.driver(FIRST)?;
        let mkfs = driver.fail_tool("mkfs.ext4")?;
        let raw = driver.create_with(wish("data", Kind::Block))?;
        let volume = Volume::with_id(&raw.id, Kind::Ext4);
        let publish_context = driver.attach(&raw, FIRST)?.publish_context;
        let target = driver.bring_up(&raw)?;
        let device = File::options().write(true).open(&target)?;
        device.write_all_at(b"precious", OUT_OF_SIGHT).and_then(|()| device.sync_all())?;
        drop(device);
        driver.unpublish(&raw, &target)?;
        driver.restart()?;

        let same_attachment = NodePublishVolumeRequest { publish_context, ..driver.mount_request(&volume, "pod") };
        driver.mount_with(same_attachment).assert_fails(Code::FailedPrecondition, "formatting would destroy");
        driver.detach(&volume, FIRST)?;
        cloud.driver(SECOND)?.bring_up(&volume).assert_fails(Code::FailedPrecondition, "formatting would destroy");

        let (by_hand, _) = cloud.seed(Kind::Ext4, json!({"name": "by-hand", "server": FIRST}))?;
        File::options().write(true).open(cloud.image(&by_hand))?.write_all_at(b"precious", OUT_OF_SIGHT)?;
        driver.bring_up(&by_hand).assert_fails(Code::FailedPrecondition, "formatting would destroy");
        assert_eq!(mkfs.calls()?, 0);
        Ok(())
    })
}

#[test]
fn a_volume_that_was_never_attached_is_formatted_without_being_read_whole_whoever_made_it() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let own = driver.create_with(wish("own", Kind::Ext4).size(100 * GIB))?;
        let (upstreams, _) = cloud.seed(Kind::Ext4, json!({"name": "upstreams", "size": 100}))?;

        for volume in [own, upstreams] {
            let device = || Ok::<_, anyhow::Error>(cloud.record(&volume)?["device"].as_str().unwrap_or("").to_owned());
            cloud.inject(ATTACH, json!({"action_error": "action_failed"}))?;
            driver.attach(&volume, FIRST).assert_fails(Code::Internal, "attach_volume failed");
            // The orchestrator does not hear the first answer, and asks again.
            driver.attach(&volume, FIRST)?;
            let counters = device()?.replace("/dev", "/sys/block") + "/stat";
            let bytes_read = || {
                let sectors = fs::read_to_string(&counters)?.split_whitespace().nth(2).map(str::parse::<i64>);
                Ok::<_, anyhow::Error>(sectors.context("no counter")?? * 512)
            };
            let before = bytes_read()?;

            write_payload(&driver.bring_up(&volume)?, "new")?;

            assert!(bytes_read()? - before < 256 * MIB);
        }
        Ok(())
    })
}
