//! A directory with a single-node access mode is on one node at a time, and a stopped holder can be released.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use super::site::{Site, cut_power, test_on};
use crate::commands::{Outcome, stowage};
use crate::harness::*;

/// Gives the node's claims the names that format 1 had before it recorded tenures.
fn drop_tenures(node: &Driver, volume: &Volume) -> Result<()> {
    let folder = node.pool().join("claims").join(volume.key());
    for name in node.pool_entries(&format!("claims/{}", volume.key()))? {
        let plain: Vec<_> = name.split('@').take(2).collect();
        fs::rename(folder.join(&name), folder.join(plain.join("@")))?;
    }
    Ok(())
}

test_on!(a_second_node_is_refused_until_the_first_has_let_go: Bind, Bindfs, Gluster);
fn a_second_node_is_refused_until_the_first_has_let_go(site: &mut Site) -> Result<()> {
    let [mut a, b, c] = site.start()?;
    for mode in [Mode::SingleNodeWriter, Mode::SingleNodeMultiWriter, Mode::SingleNodeReaderOnly] {
        let volume = c.create_with(NewVolume::new(&format!("{mode:?}"), Kind::Directory).mode(mode))?;
        a.mount(&volume)?;
        let second_pod = a.publish(&volume, "second")?;

        b.stage(&volume).assert_fails(Code::FailedPrecondition, "stowage node release node-a");
        a.kill()?;
        b.publish_read_only(&volume, "pod").assert_fails(Code::FailedPrecondition, "one node at a time");
        a.restart()?;
        a.unmount(&volume)?;
        b.stage(&volume).assert_fails(Code::FailedPrecondition, "on node node-a");
        assert_eq!(b.mounts()?, []);

        a.unpublish(&volume, &second_pod)?;
        b.mount(&volume)?;
        b.unmount(&volume)?;
    }
    Ok(())
}

test_on!(of_three_nodes_that_stage_a_directory_at_once_one_wins: Bind, Bindfs, Gluster);
fn of_three_nodes_that_stage_a_directory_at_once_one_wins(site: &mut Site) -> Result<()> {
    let nodes = site.start()?;
    for round in 0..5 {
        let volume = nodes[0].create(&format!("v{round}"), Kind::Directory)?;
        let stages = nodes.each_ref().map(|node| node.spawn(node.stage_request(&volume))).map(Pending::wait);
        assert_eq!(stages.iter().flatten().count(), 1, "{stages:?}");
    }
    Ok(())
}

// The kubelet sends only the first of a PersistentVolume's access modes.
test_on!(a_volume_with_several_access_modes_gets_the_widest: Bindfs);
fn a_volume_with_several_access_modes_gets_the_widest(site: &mut Site) -> Result<()> {
    let [a, b, _c] = site.start()?;
    let also = |mode: Mode| {
        let mut new = NewVolume::new(&format!("{mode:?}"), Kind::Directory);
        new.request.volume_capabilities.push(Kind::Directory.capability().mode(mode));
        a.create_with(new)
    };
    let (writers, readers) = (also(Mode::MultiNodeMultiWriter)?, also(Mode::MultiNodeReaderOnly)?);

    write_payload(&a.mount(&writers)?, "from a")?;
    write_payload(&b.mount(&writers)?, "from b")?;

    write_payload(&a.mount(&readers)?, "from a")?;
    expect_payload(&b.publish_read_only(&readers, "reader")?, "from a")?;
    b.mount(&readers).assert_fails(Code::FailedPrecondition, "on node node-a");
    Ok(())
}

test_on!(nodes_that_both_had_a_volume_before_the_upgrade_keep_it: Bindfs);
fn nodes_that_both_had_a_volume_before_the_upgrade_keep_it(site: &mut Site) -> Result<()> {
    let [mut a, mut b, c] = site.start()?;
    let volume = a.create("data", Kind::Directory)?;
    for node in [&a, &b] {
        node.mount(&volume.clone().mode(Mode::MultiNodeMultiWriter))?;
    }
    drop_tenures(&a, &volume)?;

    for node in [&mut a, &mut b] {
        node.restart()?;
        let target = node.mount(&volume)?;
        write_payload(&node.publish(&volume, "restarted")?, node.node_id())?;
        assert!(node.stats(&volume, &target)?.volume_condition.is_some_and(|condition| !condition.abnormal));
    }

    c.stage(&volume).assert_fails(Code::FailedPrecondition, "one node at a time");
    b.unpublish(&volume, &b.target(&volume, "restarted"))?;
    b.unmount(&volume)?;
    b.stage(&volume).assert_fails(Code::FailedPrecondition, "on node node-a");
    Ok(())
}

test_on!(a_mount_by_hand_neither_takes_a_directory_nor_waits_for_it: Bindfs);
fn a_mount_by_hand_neither_takes_a_directory_nor_waits_for_it(site: &mut Site) -> Result<()> {
    let [a, b, c] = site.start()?;
    let volume = a.create("data", Kind::Directory)?;
    let by_hand = |node: &Driver| {
        let path = site.sandbox.path(format!("on-{}", node.node_id()));
        stowage(node, ["volume", "mount", "data"]).arg(&path).text().map(|_| path)
    };

    write_payload(&by_hand(&a)?, "by hand")?;

    expect_payload(&b.mount(&volume)?, "by hand")?;
    expect_payload(&by_hand(&c)?, "by hand")?;
    a.stage(&volume).assert_fails(Code::FailedPrecondition, "on node node-b");
    Ok(())
}

test_on!(one_command_frees_a_stopped_node_which_may_then_return: Bindfs, Gluster);
fn one_command_frees_a_stopped_node_which_may_then_return(site: &mut Site) -> Result<()> {
    let ([mut a, b, _c], controller) = site.start_as_peers()?;
    let (volume, _) = a.mounted("data", Kind::Directory)?;
    let release = || stowage(&controller, ["node", "release", " node-a\r\n", "--yes"]);
    cut_power(&mut a)?;
    stowage(&controller, ["node", "release", "node-a"]).assert_exits(4, "--yes");
    b.stage(&volume).assert_fails(Code::FailedPrecondition, "on node node-a");

    assert_eq!(release().json()?, json!({ "node": "node-a", "released": [volume.id] }));

    expect_payload(&b.mount(&volume)?, "data")?;
    assert_eq!(release().text()?, "no volume is held by a node named node-a\n");
    a.restart()?;
    a.stage(&volume).assert_fails(Code::FailedPrecondition, "on node node-b");
    b.unmount(&volume)?;
    expect_payload(&a.mount(&volume)?, "data")?;
    // This comes last, because a node that has been asked takes its volumes' locks, and would then die with one.
    release().assert_exits(4, "still answers");
    b.stage(&volume).assert_fails(Code::FailedPrecondition, "on node node-a");
    Ok(())
}

test_on!(a_released_node_that_returns_guards_its_mounts_again: Bindfs);
fn a_released_node_that_returns_guards_its_mounts_again(site: &mut Site) -> Result<()> {
    let [a, b, _c] = site.start()?;
    let (volume, _) = a.mounted("data", Kind::Directory)?;
    let claims = format!("claims/{}", volume.key());
    a.signal(Signal::STOP)?;
    stowage(&b, ["node", "release", "node-a", "--yes"]).text()?;
    // Another machine stages a volume at the very same path.
    let same_path = a.pool().join(&claims).join("node-z@digest@many");
    fs::write(&same_path, a.staging(&volume).as_os_str().as_encoded_bytes())?;
    let probe = a.spawn(proto::ProbeRequest {});

    a.signal(Signal::CONT)?;

    probe.wait()?;
    wait_until("the mount is claimed", || Ok(a.pool_entries(&claims)?.len() == 2))?;
    fs::remove_file(same_path)?;
    b.stage(&volume).assert_fails(Code::FailedPrecondition, "on node node-a");
    a.unmount(&volume)?;
    Ok(b.delete(&volume)?)
}

test_on!(a_released_node_that_restarts_guards_its_images_and_doctor_names_a_second_writer: Bind);
fn a_released_node_that_restarts_guards_its_images_and_doctor_names_a_second_writer(site: &mut Site) -> Result<()> {
    let [mut a, b, _c] = site.start()?;
    let ((directory, _), (image, _)) = (a.mounted("directory", Kind::Directory)?, a.mounted("image", Kind::Ext4)?);
    a.kill()?;
    stowage(&b, ["node", "release", "node-a", "--yes"]).text()?;
    b.stage(&directory)?;

    a.restart()?;

    wait_until("both mounts are claimed", || Ok(a.pool_entries(&format!("claims/{}", image.key()))?.len() == 2))?;
    b.stage(&image).assert_fails(Code::FailedPrecondition, "on node node-a");
    let complaint = format!("node node-b holds volume {}", directory.id);
    wait_until("doctor complains", || {
        Ok(String::from_utf8(stowage(&a, ["doctor"]).output()?.stdout)?.contains(&complaint))
    })?;
    a.unmount(&image)?;
    expect_payload(&b.mount(&image)?, "image")?;
    Ok(b.unmount(&image)?)
}

test_on!(a_node_that_cannot_be_asked_is_not_released_but_can_be_forgotten: Bindfs);
fn a_node_that_cannot_be_asked_is_not_released_but_can_be_forgotten(site: &mut Site) -> Result<()> {
    let [a, _b, _c] = site.start()?;
    let volume = a.create("data", Kind::Directory)?;
    let claims = a.pool().join("claims").join(volume.key());
    fs::create_dir_all(&claims)?;
    fs::write(claims.join("not-upgraded@digest"), "/mnt/data")?;

    stowage(&a, ["node", "release", "not-upgraded", "--yes"]).assert_exits(5, "cannot tell");

    a.delete(&volume).assert_fails(Code::FailedPrecondition, "on node not-upgraded");
    stowage(&a, ["node", "forget", "not-upgraded", "--yes"]).text()?;
    Ok(a.delete(&volume)?)
}
