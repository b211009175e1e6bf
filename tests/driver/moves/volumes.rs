use std::fs;
use std::os::unix::fs::MetadataExt;

use stowage::proto::ListSnapshotsRequest;

use super::*;
use crate::peers::cluster::{owner, three, three_and_a_controller};

test_each_store!(a_volume_moves_with_its_data_and_snapshots, and Xfs);
fn a_volume_moves_with_its_data_and_snapshots(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let ([a, b, _c], controller) = three_and_a_controller(sandbox)?;
    let (volume, target) = mounted_on(&controller, &a, "data", kind)?;
    let snapshot = controller.snapshot("before", &volume)?;
    write_payload(&target, "later")?;
    a.unmount(&volume)?;
    let before = stowage(&controller, ["volume", "show", "data"]).json()?;

    assert_eq!(move_to(&controller, "data", &b).text()?, "moved data to node node-b\n");

    let after = stowage(&controller, ["volume", "show", "data"]).json()?;
    assert_eq!(after["id"], at(&volume, &b).id);
    for field in ["name", "type", "size_bytes"] {
        assert_eq!(after[field], before[field], "{field}");
    }
    if kind.is_reserved() {
        assert!(allocated_bytes(&b.image(&volume))? >= kind.small_size());
    }
    expect_on(&b, &volume, "later")?;
    expect_empty([&a], &["volumes", "snapshots"])?;
    expect_empty([&a, &b], IN_TRANSIT)?;
    stowage(&controller, ["volume", "restore", "data", "--from-snapshot", "before", "--yes"]).text()?;
    expect_on(&b, &volume, "data")?;
    let restored = controller.create_with(NewVolume::new("restored", kind).restoring(&snapshot))?;
    expect_on(&b, &restored, "data")
}

test_each_store!(a_mounted_volume_moves_after_its_unmount_with_all_that_was_written);
fn a_mounted_volume_moves_after_its_unmount_with_all_that_was_written(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let [a, b, c] = three(sandbox)?;
    let (volume, target) = mounted_on(&a, &a, "data", kind)?;

    move_to(&c, "data", &b).arg("--no-wait").text()?;

    let says_so = |it: &Value| it["waiting"].as_str().is_some_and(|text| text.contains("after the unmount"));
    wait_for_move(&b, "it says what it waits for", says_so)?;
    b.stage(&at(&volume, &b)).assert_fails(Code::NotFound, "does not exist");
    write_payload(&target, "written after the first copy")?;
    a.publish(&volume, "second-pod").and_then(|second| a.unpublish(&volume, &second))?;
    let late = a.snapshot("late", &volume)?;
    c.expand(&volume, kind.small_size() + 16 * MIB)?;
    a.unmount(&volume)?;
    assert!(a.stage(&volume).is_err());
    move_to(&a, "data", &b).text()?;

    expect_on(&b, &volume, "written after the first copy")?;
    assert_eq!(stowage(&a, ["volume", "show", "data"]).json()?["size_bytes"], kind.small_size() + 16 * MIB);
    assert_eq!(b.pool_entries("snapshots")?.len(), 1);
    a.unmount(&volume)?;
    Ok(a.delete_snapshot(&late)?)
}

#[test]
fn a_directory_keeps_its_owners_links_and_holes() -> Result<()> {
    sandbox(|sandbox| {
        let [a, b, _c] = three(sandbox)?;
        let (volume, target) = mounted_on(&a, &a, "data", Kind::Directory)?;
        let script = r#"cd "$1"; mkdir -p deep/er; echo x >deep/er/file; ln deep/er/file twin; ln -s /etc/passwd link
            mkfifo pipe; truncate -s 1G sparse; chown 7:8 twin .; chmod 4750 twin; setfacl -m u:9:r payload"#;
        cmd!("sh", "-ec", script, "sh", target)?;
        let listing = r#"cd "$1"; find . -printf '%p %y %U %G %m %n %T@ %l\n' | sort; getfacl payload"#;
        let before = cmd!("sh", "-ec", listing, "sh", target)?;
        a.unmount(&volume)?;

        move_to(&a, "data", &b).text()?;

        assert_eq!(cmd!("sh", "-ec", listing, "sh", b.content(&volume))?, before);
        let sparse = fs::metadata(b.content(&volume).join("sparse"))?;
        assert_eq!((sparse.len(), sparse.blocks()), (1 << 30, 0));
        Ok(())
    })
}

#[test]
fn an_old_id_never_deletes_as_ok_while_the_data_lives() -> Result<()> {
    sandbox(|sandbox| {
        let ([mut a, mut b, _c], controller) = three_and_a_controller(sandbox)?;
        let volume = filled_on(&controller, &a, "data", Kind::Directory)?;
        move_to(&controller, "data", &b).text()?;
        let moved = at(&volume, &b);

        controller.delete(&volume).assert_fails(Code::FailedPrecondition, &moved.id);
        b.kill()?;
        controller.delete(&volume).assert_fails(Code::Aborted, "may have moved");
        b.restart()?;
        a.kill()?;
        // With no peers, as with a controller that knows nothing of moves, the pool alone decides.
        let alone = sandbox.node("alone").node_id("node-a").pool(a.pool()).start()?;
        alone.delete(&volume).assert_fails(Code::FailedPrecondition, &moved.id);
        stowage(&controller, ["node", "forget", "node-a", "--yes"]).text()?;
        controller.delete(&volume).assert_fails(Code::FailedPrecondition, &moved.id);
        b.kill()?;
        controller.delete(&volume).assert_fails(Code::Aborted, "may have moved");
        b.restart()?;

        expect_on(&b, &volume, "data")?;
        controller.delete(&moved)?;
        Ok(controller.delete(&volume)?)
    })
}

#[test]
fn a_snapshot_goes_by_its_old_id_after_its_node_is_destroyed() -> Result<()> {
    sandbox(|sandbox| {
        let ([mut a, b, c], controller) = three_and_a_controller(sandbox)?;
        let volume = filled_on(&controller, &a, "data", Kind::Ext4)?;
        let snapshot = controller.snapshot("nightly", &volume)?;
        move_to(&controller, "data", &b).text()?;
        move_to(&controller, "data", &c).text()?;
        a.kill()?;
        stowage(&controller, ["node", "forget", "node-a", "--yes"]).text()?;

        let request = ListSnapshotsRequest { snapshot_id: snapshot.snapshot_id.clone(), ..Default::default() };
        let found = controller.call(request)?.entries.remove(0).snapshot.context("no snapshot")?;
        let restored = controller.create_with(NewVolume::new("restored", Kind::Ext4).restoring(&snapshot))?;

        assert_eq!((found.snapshot_id, found.source_volume_id), (snapshot.snapshot_id.clone(), at(&volume, &c).id));
        assert_eq!(owner(&restored), "node-c");
        expect_on(&c, &restored, "data")?;
        controller.delete_snapshot(&snapshot)?;
        expect_empty([&b, &c], &["snapshots"])
    })
}

#[test]
fn a_volume_can_move_back_and_leaves_no_trace_once_deleted() -> Result<()> {
    sandbox(|sandbox| {
        let [a, b, c] = three(sandbox)?;
        let volume = filled_on(&a, &a, "data", Kind::Reserved)?;

        assert_eq!(move_to(&a, "data", &a).text()?, "volume data is on node node-a already\n");
        for node in [&b, &c, &a] {
            assert_eq!(move_to(&b, "data", node).json()?["moved"][0]["new_id"], at(&volume, node).id);
        }

        expect_on(&a, &volume, "data")?;
        c.delete(&volume)?;
        b.delete(&at(&volume, &b))?;
        expect_empty([&a, &b, &c], &[IN_TRANSIT, &["volumes", "moved"]].concat())
    })
}

#[test]
fn a_move_that_cannot_work_is_refused_before_anything_changes() -> Result<()> {
    sandbox(|sandbox| {
        let [a, b, mut c] = three(sandbox)?;
        mounted_on(&a, &a, "data", Kind::Directory)?;
        c.kill()?;

        move_to(&a, "data", &c).assert_exits(5, "node-c");
        c.restart()?;
        stowage(&a, ["volume", "move", "data", "--to", "node-x"]).assert_exits(4, "no node is named node-x");
        stowage(&a, ["node", "evacuate", "node-a", "--to", "node-a", "--yes"]).assert_exits(2, "name another");
        move_to(&a, "other", &b).assert_exits(3, "no volume");
        stowage(&a, ["volume", "move", "data", "--cancel"]).assert_exits(4, "is not being moved");
        assert!(move_to(&a, "data", &b).arg("--dry-run").text()?.contains("node-a  node-b"));
        expect_empty([&a, &b, &c], IN_TRANSIT)?;

        move_to(&a, "data", &b).arg("--no-wait").text()?;
        move_to(&a, "data", &c).assert_exits(4, "is being moved to node node-b");
        move_to(&a, "data", &a).assert_exits(4, "is being moved to node node-b");
        Ok(())
    })
}
