//! Volumes grow: while mounted where the kernel allows it, and otherwise at the next stage.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::thread::{CapabilitySet, capabilities};

use crate::harness::*;

/// Four times the size that the volume was created with.
fn larger(volume: &Volume) -> i64 {
    4 * volume.created.capacity_bytes
}

/// A filesystem keeps part of its device for itself, so this allows for a quarter.
#[track_caller]
fn assert_grown(volume: &Volume, target: &Path) -> Result<()> {
    let size = visible_size(target)?;
    assert!((larger(volume) / 4 * 3..=larger(volume)).contains(&size), "{size} of {} bytes", larger(volume));
    expect_payload(target, "data")
}

test_each_kind!(a_mounted_volume_grows: Xfs, Btrfs, Block);
fn a_mounted_volume_grows(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, writer) = driver.mounted("data", kind)?;
    let reader = driver.publish_read_only(&volume, "reader")?;

    assert!(driver.expand(&volume, larger(&volume))?.node_expansion_required);
    // The orchestrator may name any of the targets, and may repeat itself.
    for target in [&reader, &writer] {
        assert_eq!(driver.node_expand(&volume, target, larger(&volume))?.capacity_bytes, larger(&volume));
        assert_grown(&volume, &writer)?;
        assert_grown(&volume, &reader)?;
    }
    Ok(())
}

/// Growing a mounted ext4 needs CAP_SYS_RESOURCE, so the outcome depends on the machine.
#[test]
fn a_mounted_ext4_grows_or_says_that_it_will_at_the_next_stage() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (volume, target) = driver.mounted("data", Kind::Ext4)?;
        driver.expand(&volume, larger(&volume))?;

        let reply = driver.node_expand(&volume, &target, larger(&volume));

        if capabilities(None)?.effective.contains(CapabilitySet::SYS_RESOURCE) {
            reply?;
        } else {
            reply.assert_fails(Code::FailedPrecondition, "CAP_SYS_RESOURCE");
            driver.mount(&volume)?;
            driver.unmount(&volume)?;
            driver.mount(&volume)?;
            driver.node_expand(&volume, &target, larger(&volume))?;
        }
        assert_grown(&volume, &target)
    })
}

test_each_store!(an_unmounted_volume_grows_at_its_next_stage if device, and Xfs, Btrfs);
fn an_unmounted_volume_grows_at_its_next_stage(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, _) = driver.mounted("data", kind)?;
    driver.unmount(&volume)?;

    driver.expand(&volume, larger(&volume))?;

    assert_grown(&volume, &driver.mount(&volume)?)
}

test_each_store!(a_larger_restore_or_clone_fills_its_size if device, and Xfs, Btrfs);
fn a_larger_restore_or_clone_fills_its_size(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (source, _) = driver.mounted("data", kind)?;
    let snapshot = driver.snapshot("snapshot", &source)?;

    for copy in [NewVolume::new("restored", kind).restoring(&snapshot), NewVolume::new("clone", kind).cloning(&source)]
    {
        let copy = driver.create_with(copy.size(larger(&source)))?;
        assert_grown(&source, &driver.mount(&copy)?)?;
    }
    Ok(())
}

#[test]
fn a_directory_grows_without_the_node() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (volume, target) = driver.mounted("data", Kind::Directory)?;

        let expanded = driver.expand(&volume, larger(&volume))?;

        assert_eq!((expanded.capacity_bytes, expanded.node_expansion_required), (larger(&volume), false));
        assert_eq!(driver.node_expand(&volume, &target, larger(&volume))?.capacity_bytes, larger(&volume));
        Ok(())
    })
}

#[test]
fn a_kill_during_an_offline_resize_is_repaired_by_the_next_stage() -> Result<()> {
    // resize2fs marks the filesystem as having errors until it has finished, and its counts are wrong meanwhile.
    const STOP_HALFWAY: &str = r#"
        for word; do [ -e "$word" ] && device=$word; done
        printf 'ssv state 2\nsetb 20000 100\nset_bg 0 free_blocks_count 1\n' | debugfs -w -f - "$device" && hold"#;
    sandbox(|sandbox| {
        let mut driver = sandbox.driver().wrapper(["setpriv", "--bounding-set", "-sys_resource"]).start()?;
        let (volume, _) = driver.mounted("data", Kind::Ext4)?;
        driver.unmount(&volume)?;
        driver.expand(&volume, larger(&volume))?;
        let resize = driver.script_tool("resize2fs", STOP_HALFWAY)?;
        let _interrupted = driver.spawn(driver.stage_request(&volume));
        resize.wait_until_held()?;

        driver.restart()?;
        wait_until("resize2fs has died with the driver", || Ok(resize.running()? == 0))?;
        drop(resize);
        check_filesystem(&driver.image(&volume), Kind::Ext4).expect_err("the resize was cut short");

        assert_grown(&volume, &driver.mount(&volume)?)?;
        driver.unmount(&volume)?;
        check_filesystem(&driver.image(&volume), Kind::Ext4)?;
        driver.expect_nothing_attached(sandbox)
    })
}

#[test]
fn a_preallocated_ext4_stays_allocated_when_it_grows() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let volume = driver.create_with(NewVolume::new("data", Kind::Ext4).parameter("preallocate", "true"))?;
        write_payload(&driver.mount(&volume)?, "data")?;
        driver.unmount(&volume)?;
        driver.expand(&volume, larger(&volume))?;

        assert_grown(&volume, &driver.mount(&volume)?)?;

        driver.unmount(&volume)?;
        let image = driver.image(&volume).metadata()?;
        assert!(image.blocks() * 512 >= image.len(), "{image:?}");
        Ok(())
    })
}

#[test]
fn expansion_checks_its_capability_and_accepts_a_volume_that_is_large_enough() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (volume, target) = driver.mounted("data", Kind::Directory)?;
        let as_block = Volume { capability: Kind::Block.capability(), ..volume.clone() };

        driver.expand(&as_block, 64 * MIB).assert_fails(Code::InvalidArgument, "");
        driver.node_expand(&as_block, &target, MIB).assert_fails(Code::InvalidArgument, "no block device");

        let capacity_range = Some(proto::CapacityRange { required_bytes: MIB, limit_bytes: MIB });
        let smaller =
            proto::ControllerExpandVolumeRequest { volume_id: volume.id, capacity_range, ..Default::default() };
        assert_eq!(driver.call(smaller)?.capacity_bytes, Kind::Directory.small_size());
        Ok(())
    })
}
