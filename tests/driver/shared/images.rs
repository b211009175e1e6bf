//! An image has one writer in the cluster, and only that one can copy it.

use std::fs;

use super::site::{Site, cut_power, test_on};
use crate::harness::*;

test_on!(an_image_has_one_writer_even_while_its_driver_is_down: Bind, Gluster);
fn an_image_has_one_writer_even_while_its_driver_is_down(site: &mut Site) -> Result<()> {
    let [mut a, b, c] = site.start()?;
    for kind in [Kind::Ext4, Kind::Block] {
        let volume = c.create(&format!("{kind:?}"), kind)?;
        b.stage(&volume).and_then(|()| b.unstage(&volume))?;
        let target = a.mount(&volume)?;
        b.stage(&volume).assert_fails(Code::FailedPrecondition, "on node node-a");

        a.kill()?;
        b.stage(&volume).assert_fails(Code::FailedPrecondition, "on node node-a");
        c.delete(&volume).assert_fails(Code::FailedPrecondition, "on node node-a");
        write_payload(&target, "written meanwhile")?;
        a.restart()?;
        c.publish(&volume, "pod").assert_fails(Code::FailedPrecondition, "on node node-a");
        a.unmount(&volume)?;

        expect_payload(&b.mount(&volume)?, "written meanwhile")?;
        b.unmount(&volume)?;
        c.delete(&volume)?;
    }
    b.expect_nothing_attached(site.sandbox)
}

test_on!(of_three_nodes_that_stage_at_once_one_wins: Bind, Gluster);
fn of_three_nodes_that_stage_at_once_one_wins(site: &mut Site) -> Result<()> {
    let nodes = site.start()?;
    let volume = nodes[0].create("data", Kind::Ext4)?;

    let stages = nodes.each_ref().map(|node| node.spawn(node.stage_request(&volume))).map(Pending::wait);

    assert_eq!(stages.iter().flatten().count(), 1, "{stages:?}");
    site.sandbox.expect_loop_devices(1)?;
    nodes.iter().try_for_each(|node| Ok(node.unstage(&volume)?))
}

test_on!(forgetting_a_node_frees_its_image_only_once_it_cannot_write: Bind, Gluster);
fn forgetting_a_node_frees_its_image_only_once_it_cannot_write(site: &mut Site) -> Result<()> {
    let [mut a, mut b, c] = site.start()?;
    let (volume, _) = a.mounted("data", Kind::Ext4)?;
    c.stage(&volume).assert_fails(Code::FailedPrecondition, "--forget-nodes");
    b.kill()?;
    let b = b.settings().flags(["--forget-nodes", "node-a"]).start()?;
    b.stage(&volume).assert_fails(Code::FailedPrecondition, "loop device");

    cut_power(&mut a)?;

    expect_payload(&b.mount(&volume)?, "data")?;
    a.restart()?;
    a.stage(&volume).assert_fails(Code::FailedPrecondition, "on node node-b");
    Ok(b.unmount(&volume)?)
}

test_on!(a_mounted_image_grows_through_another_node: Bind, Gluster);
fn a_mounted_image_grows_through_another_node(site: &mut Site) -> Result<()> {
    let [a, b, _c] = site.start()?;
    let (volume, target) = a.mounted("data", Kind::Block)?;
    for size in [64 * MIB, 128 * MIB, 192 * MIB] {
        b.expand(&volume, size)?;
        a.node_expand(&volume, &target, size)?;
        assert_eq!(visible_size(&target)?, size);
    }
    Ok(a.unmount(&volume)?)
}

test_on!(without_peers_only_the_holder_copies_a_mounted_image: Bind, Gluster);
fn without_peers_only_the_holder_copies_a_mounted_image(site: &mut Site) -> Result<()> {
    let [a, b, c] = site.start()?;
    let (volume, _) = a.mounted("data", Kind::Ext4)?;
    let cloning = NewVolume::new("clone", Kind::Ext4).cloning(&volume);

    b.snapshot("copy", &volume).assert_fails(Code::FailedPrecondition, "on node node-a");
    c.create_with(cloning.clone()).assert_fails(Code::FailedPrecondition, "on node node-a");

    assert_eq!(c.list_snapshots()?, []);
    assert_eq!(a.snapshot("copy", &volume)?, b.snapshot("copy", &volume)?);
    a.unmount(&volume)?;
    let clone = c.create_with(cloning)?;
    expect_payload(&b.mount(&clone)?, "data")?;
    Ok(b.unmount(&clone)?)
}

test_on!(peers_pass_a_snapshot_to_the_holder_which_freezes_the_image: Bind, Gluster);
fn peers_pass_a_snapshot_to_the_holder_which_freezes_the_image(site: &mut Site) -> Result<()> {
    let ([a, b, mut c], controller) = site.start_as_peers()?;
    let volume = controller.create("data", Kind::Ext4)?;
    let target = c.mount(&volume)?;

    for asked in [&a, &controller] {
        // Never synced: only a freeze on the holder brings this into the image.
        let name = asked.node_id();
        fs::write(target.join("unsynced"), name)?;
        let snapshot = asked.snapshot(name, &volume)?;

        check_filesystem(&b.pool().join("snapshots").join(&snapshot.snapshot_id).join("image"), Kind::Ext4)?;
        let restored = asked.create_with(NewVolume::new(name, Kind::Ext4).restoring(&snapshot))?;
        assert_eq!(fs::read_to_string(b.mount(&restored)?.join("unsynced"))?, name);
        b.unmount(&restored)?;
    }

    assert!(!is_frozen(&target)? && !controller.pool().exists());
    c.kill()?;
    controller.snapshot("late", &volume).assert_fails(Code::FailedPrecondition, "on node node-c");
    site.unmount("node-a")?;
    controller.create("other", Kind::Directory)?;
    cut_power(&mut c)
}

test_on!(an_image_is_refused_for_many_nodes: Bind);
fn an_image_is_refused_for_many_nodes(site: &mut Site) -> Result<()> {
    let [a, b, _c] = site.start()?;
    let many = NewVolume::new("data", Kind::Ext4).mode(Mode::MultiNodeMultiWriter);
    a.create_with(many).assert_fails(Code::InvalidArgument, "one node at a time");
    let volume = a.create("data", Kind::Ext4)?.mode(Mode::MultiNodeReaderOnly);
    b.stage(&volume).assert_fails(Code::FailedPrecondition, "one node at a time");

    // A read-only copy may ask for ReadOnlyMany, as Velero's does, and still has one node at a time.
    let volume = volume.mode(Mode::SingleNodeWriter);
    write_payload(&a.mount(&volume)?, "saved")?;
    let copy = NewVolume::new("copy", Kind::Ext4).restoring(&a.snapshot("nightly", &volume)?);
    let copy = a.create_with(copy.mode(Mode::MultiNodeReaderOnly))?;
    expect_payload(&b.mount(&copy)?, "saved")?;
    a.stage(&copy).assert_fails(Code::FailedPrecondition, "on node node-b");
    Ok(())
}
