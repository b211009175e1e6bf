//! Snapshots, restores and clones.

use serde_json::json;

use super::cluster::*;
use crate::harness::*;

test_each_kind!(copies_hold_the_data_of_their_moment_and_mount_beside_the_source: Ext4, Xfs, Block);
fn copies_hold_the_data_of_their_moment_and_mount_beside_the_source(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let cluster = Cluster::start(sandbox)?;
    let driver = cluster.driver("n1")?;
    let source = driver.filled(wish("source", kind))?;

    let snapshot = driver.snapshot("nightly", &source)?;
    let cloned = driver.create_with(wish("cloned", kind).cloning(&source))?;
    let target = driver.bring_up(&source)?;
    write_payload(&target, "later")?;
    let restored = driver.create_with(wish("restored", kind).size(2 * kind.small_size()).restoring(&snapshot))?;

    assert_eq!(
        (snapshot.snapshot_id.as_str(), snapshot.size_bytes),
        ("InCluster:///source/nightly", kind.small_size())
    );
    expect_payload(&driver.bring_up(&cloned)?, "source")?;
    let larger = driver.bring_up(&restored)?;
    expect_payload(&larger, "source")?;
    assert!(visible_size(&larger)? > kind.small_size());
    expect_payload(&target, "later")
}

#[test]
fn a_snapshot_outlives_its_source_and_takes_the_rest_with_it() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let source = driver.filled(wish("source", Kind::Ext4))?;
        let snapshot = driver.snapshot("nightly", &source)?;

        driver.delete(&source)?;

        assert!(driver.list()?.is_empty());
        let restored = driver.create_with(wish("restored", Kind::Ext4).restoring(&snapshot))?;
        driver.delete_snapshot(&snapshot)?;
        driver.expect_content(&restored, "source")?;
        driver.delete(&restored)?;
        cluster.expect_empty()
    })
}

#[test]
fn a_deleted_volume_is_restored_under_its_own_name() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let source = driver.filled(wish("data", Kind::Ext4))?;
        let snapshot = driver.snapshot("nightly", &source)?;
        driver.delete(&source)?;

        let restored = driver.create_with(wish("data", Kind::Ext4).restoring(&snapshot))?;

        driver.expect_content(&restored, "data")?;
        assert_eq!(driver.list_snapshots()?, [snapshot]);
        Ok(())
    })
}

#[test]
fn a_restored_volume_keeps_its_filesystem_whatever_its_class_says() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let snapshot = driver.snapshot("nightly", &driver.filled(wish("source", Kind::Xfs))?)?;

        let restored = driver.create_with(wish("restored", Kind::Ext4).size(GIB).restoring(&snapshot))?;

        assert_eq!(driver.attach_to(&restored, "n1")?.publish_context[&format!("{PREFIX}fs-type")], "xfs");
        driver.expect_content(&restored, "source")
    })
}

#[test]
fn a_failed_snapshot_is_reported_and_taken_afresh() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let source = driver.create_with(wish("source", Kind::Block))?;

        cluster.inject(SNAPSHOT, json!({"spoil": true}))?;
        driver.snapshot("nightly", &source).assert_fails(Code::Internal, "out of space");
        assert!(cluster.snapshots()?.is_empty());

        cluster.inject(SNAPSHOT, json!({"spoil": true, "lose_reply": true}))?;
        assert!(driver.snapshot("nightly", &source).is_err());
        assert!(driver.snapshot("nightly", &source)?.ready_to_use);
        assert_eq!(cluster.snapshots()?[0]["flags"], json!(["SUCCESSFUL"]));
        Ok(())
    })
}

#[test]
fn a_failed_clone_is_reported_and_made_afresh() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let source = driver.filled(wish("source", Kind::Ext4))?;
        let wish = wish("cloned", Kind::Ext4).cloning(&source);

        cluster.inject(CLONE, json!({"spoil": true}))?;
        driver.create_with(wish.clone()).assert_fails(Code::Internal, "cloning source into cloned");

        assert_eq!(cluster.names("resources")?, ["source"]);
        driver.expect_content(&driver.create_with(wish)?, "source")
    })
}

#[test]
fn a_snapshot_is_restored_on_a_node_that_is_up() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n2")?;
        let snapshot = driver.snapshot("nightly", &driver.filled(wish("source", Kind::Ext4))?)?;
        cluster.node("n1", "down")?;

        let restored = driver.create_with(class("restored", Kind::Ext4, &[("autoPlace", "2")]).restoring(&snapshot))?;

        assert_eq!(cluster.layout(&restored)?, "n2 n3 bare:tiebreaker");
        driver.expect_content(&restored, "source")
    })
}

#[test]
fn a_pool_without_snapshots_and_a_shipped_snapshot_are_refused() -> Result<()> {
    in_cluster(|cluster| {
        cluster.control("nodes", json!({"name": "old", "pools": {"thick": {"kind": "LVM"}}}))?;
        let driver = cluster.driver("n1")?;
        let volume = driver.create_with(class("data", Kind::Block, &[("storagePool", "thick")]))?;

        driver.snapshot("nightly", &volume).assert_fails(Code::FailedPrecondition, "thin LVM");
        Ok(())
    })
}

#[test]
fn an_interrupted_restore_is_neither_handed_to_another_order_nor_ready_without_its_satellite() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let single = |name| class(name, Kind::Ext4, &[("nodeList", "n2"), ("storagePool", "pool_k8s")]);
        let source = driver.create_with(single("source"))?;
        let snapshot = driver.snapshot("nightly", &source)?;
        let restore = || driver.create_with(single("copy").restoring(&snapshot));
        restore()?;
        let origin = format!("snapshot {}", snapshot.snapshot_id);
        let interrupted = json!({"override_props": {"Aux/stowage-unfinished": origin}});
        cluster.call(reqwest::Method::PUT, "v1/resource-definitions/copy", interrupted)?;

        driver.create_with(single("copy")).assert_fails(Code::AlreadyExists, "source");
        cluster.node("n2", "down")?;
        restore().assert_fails(Code::Unavailable, "n2");
        assert_eq!(driver.list()?, ["source"]);

        cluster.node("n2", "up")?;
        restore()?;
        assert_eq!(driver.list()?, ["copy", "source"]);
        Ok(())
    })
}
