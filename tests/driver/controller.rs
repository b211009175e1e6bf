//! Creating, finding, growing and deleting volumes.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::harness::proto::*;
use crate::harness::{Volume, *};

#[test]
fn a_name_is_reused_only_by_a_request_that_its_volume_satisfies() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let volume = driver.create("data", Kind::Ext4)?;
        let other = driver.create("other", Kind::Ext4)?;
        let again = || NewVolume::new("data", Kind::Ext4);

        assert_eq!(driver.create_with(again().range(16 * MIB, 64 * MIB))?, volume);
        for conflicting in [
            again().size(64 * MIB),
            again().range(8 * MIB, 16 * MIB),
            again().parameter("uid", "7"),
            again().cloning(&other),
            NewVolume::new("data", Kind::Directory),
            NewVolume::new("data", Kind::Btrfs).size(0),
        ] {
            driver.create_with(conflicting).assert_fails(Code::AlreadyExists, "data");
        }
        assert_eq!(driver.get(&volume)?.volume, Some(volume.created));
        Ok(())
    })
}

#[test]
fn identical_creates_at_once_make_one_volume() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let calls: Vec<_> = (0..16).map(|_| driver.spawn(NewVolume::new("data", Kind::Ext4).request)).collect();
        for call in calls {
            let id = call.wait()?.volume.context("no volume")?.volume_id;
            assert_eq!(driver.list()?, [id]);
        }
        assert!(driver.pool_entries("tmp")?.is_empty());
        Ok(())
    })
}

#[test]
fn a_volume_made_again_after_deletion_is_empty() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let volume = driver.create("data", Kind::Directory)?;
        write_payload(&driver.mount(&volume)?, "old")?;
        driver.unmount(&volume)?;
        driver.delete(&volume)?;

        let target = driver.mount(&driver.create("data", Kind::Directory)?)?;
        assert_eq!(fs::read_dir(target)?.count(), 0);
        Ok(())
    })
}

#[test]
fn deletion_follows_no_symlink_and_is_not_stopped_by_immutable_files() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let outside = sandbox.folder("outside")?;
        write_payload(&outside, "kept")?;
        let volume = driver.create("data", Kind::Directory)?;
        let target = driver.mount(&volume)?;
        std::os::unix::fs::symlink(&outside, target.join("link"))?;
        write_payload(&target, "immutable")?;
        cmd!("chattr", "+i", target.join("payload"))?;
        driver.unmount(&volume)?;

        driver.delete(&volume)?;

        assert!(driver.pool_entries("volumes")?.is_empty() && driver.pool_entries("tmp")?.is_empty());
        expect_payload(&outside, "kept")
    })
}

#[test]
fn a_deletion_that_was_cut_short_is_finished_by_its_retry() -> Result<()> {
    sandbox(|sandbox| {
        let mut driver = sandbox.driver().start()?;
        for (lost, moved_away) in [("image", false), ("record.json", false), ("image", true), ("record.json", true)] {
            let volume = driver.create("data", Kind::Ext4)?;
            driver.mount(&volume)?;
            driver.unmount(&volume)?;
            driver.kill()?;
            fs::remove_file(driver.volume_folder(&volume).join(lost))?;
            if moved_away {
                fs::rename(driver.volume_folder(&volume), driver.pool().join("tmp").join(volume.key()))?;
            }
            driver.restart()?;

            driver.delete(&volume)?;

            assert!(driver.pool_entries("volumes")?.is_empty(), "without {lost}");
            wait_until("tmp is empty", || Ok(driver.pool_entries("tmp")?.is_empty()))?;
            driver.expect_nothing_attached(sandbox)?;
        }
        Ok(())
    })
}

#[test]
fn paging_skips_and_repeats_nothing_while_volumes_are_deleted() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        for number in 0..7 {
            driver.create(&format!("data-{number}"), Kind::Directory)?;
        }
        let all = driver.list()?;
        let (mut seen, mut starting_token) = (Vec::new(), String::new());
        for size in [3, 3, 1] {
            let page = driver.call(ListVolumesRequest { max_entries: 3, starting_token })?;
            assert_eq!(page.entries.len(), size);
            seen.extend(page.entries.into_iter().filter_map(|entry| Some(entry.volume?.volume_id)));
            driver.delete(&Volume::with_id(&seen[seen.len() - 1], Kind::Directory))?;
            starting_token = page.next_token;
        }
        assert_eq!((seen, starting_token.as_str()), (all, ""));

        let list =
            |max_entries, token: &str| driver.call(ListVolumesRequest { max_entries, starting_token: token.into() });
        list(0, "nonsense").assert_fails(Code::Aborted, "token");
        list(-1, "").assert_fails(Code::InvalidArgument, "max_entries");
        Ok(())
    })
}

#[test]
fn only_capabilities_that_a_volume_has_are_confirmed() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let validate = |volume: &Volume, volume_capabilities| {
            let volume_id = volume.id.clone();
            driver.call(ValidateVolumeCapabilitiesRequest { volume_id, volume_capabilities, ..Default::default() })
        };
        for (kind, other) in [(Kind::Directory, Kind::Block), (Kind::Ext4, Kind::Xfs)] {
            let volume = driver.create(&format!("{kind:?}"), kind)?;
            let possible = vec![kind.capability(), kind.capability().mode(Mode::SingleNodeMultiWriter)];
            let confirmed = validate(&volume, possible.clone())?.confirmed.context("not confirmed")?;
            assert_eq!(confirmed.volume_capabilities, possible);

            let for_many =
                if kind.has_device() { Kind::Block } else { kind }.capability().mode(Mode::MultiNodeMultiWriter);
            for impossible in [other.capability(), for_many] {
                let answer = validate(&volume, vec![kind.capability(), impossible])?;
                assert!(answer.confirmed.is_none() && !answer.message.is_empty(), "{kind:?}: {answer:?}");
            }
            validate(&volume, vec![]).assert_fails(Code::InvalidArgument, "capabilit");
        }
        Ok(())
    })
}

#[test]
fn capacity_is_the_free_space_less_the_headroom_and_zero_for_what_it_cannot_serve() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "tmpfs", 64 * MIB)?;
        let driver = sandbox.driver().pool(disk.path()).start()?;
        let capacity = |request: GetCapacityRequest| driver.call(request).map(|answer| answer.available_capacity);
        let on = |node| GetCapacityRequest { accessible_topology: Some(node_topology(node)), ..Default::default() };
        assert!((62 * MIB..63 * MIB).contains(&capacity(GetCapacityRequest::default())?));

        driver.create_with(NewVolume::new("data", Kind::Block).parameter("preallocate", "true"))?;

        assert!((30 * MIB..=31 * MIB).contains(&capacity(on("node-a"))?));
        assert_eq!(capacity(on("node-b"))?, 0);
        let volume_capabilities = vec![Kind::Block.capability().mode(Mode::MultiNodeMultiWriter)];
        assert_eq!(capacity(GetCapacityRequest { volume_capabilities, ..Default::default() })?, 0);
        Ok(())
    })
}

#[test]
fn a_volume_is_made_only_where_its_topology_allows() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let new = || NewVolume::new("data", Kind::Directory);
        driver.create_with(new().requisite(&["node-b"])).assert_fails(Code::ResourceExhausted, "node-");
        assert!(driver.list()?.is_empty());

        let volume = driver.create_with(new().requisite(&["node-b", "node-a"]).preferred(&["node-b"]))?;
        assert_eq!(volume.created.accessible_topology, [node_topology("node-a")]);
        Ok(())
    })
}

#[test]
fn a_preallocated_image_stays_allocated_when_it_is_grown_or_copied() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let new = |name| NewVolume::new(name, Kind::Block).size(8 * MIB).parameter("preallocate", "true");
        let volume = driver.create_with(new("data"))?;
        let clone = driver.create_with(new("clone").cloning(&volume))?;
        driver.expand(&volume, 16 * MIB)?;

        assert!(fs::metadata(driver.image(&volume))?.blocks() * 512 >= 16 << 20);
        assert!(fs::metadata(driver.image(&clone))?.blocks() * 512 >= 8 << 20);
        Ok(())
    })
}

#[test]
fn a_separate_controller_never_detaches_a_published_block_volume() -> Result<()> {
    sandbox(|sandbox| {
        let node = sandbox.driver().start()?;
        let controller = sandbox.node("controller").node_id(node.node_id()).pool(node.pool());
        let controller = controller.flags(["--mode", "controller"]).wrapper(["unshare", "--mount"]).start()?;
        let (volume, target) = node.mounted("data", Kind::Block)?;

        controller.delete(&volume).assert_fails(Code::FailedPrecondition, "in use");

        sandbox.expect_loop_devices(1)?;
        expect_payload(&target, "data")?;
        node.unmount(&volume)?;
        Ok(controller.delete(&volume)?)
    })
}

test_each_kind!(replacing_a_damaged_marker_strands_no_attached_image: Ext4, Block);
fn replacing_a_damaged_marker_strands_no_attached_image(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, _) = driver.mounted("data", kind)?;
    let marker = driver.pool().join("pool.json");
    fs::write(&marker, "{")?;
    driver.probe().assert_fails(Code::FailedPrecondition, "start-afresh");

    fs::remove_file(marker)?;
    fs::write(driver.pool().join("start-afresh"), "")?;

    let second = driver.publish(&volume, "second")?;
    expect_payload(&second, "data")?;
    driver.unpublish(&volume, &second)?;
    driver.unmount(&volume)?;
    driver.expect_nothing_attached(sandbox)?;
    Ok(driver.delete(&volume)?)
}
