//! Creating, deleting, growing and listing, and a volume's condition.

use reqwest::Method;
use serde_json::json;

use super::cluster::*;
use crate::harness::proto::*;
use crate::harness::{Volume, *};

#[test]
fn a_repeated_create_changes_nothing_and_a_different_one_is_refused() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let volume = driver.create_with(wish("data", Kind::Ext4))?;
        let changes = cluster.changes()?.len();

        assert_eq!(driver.create_with(wish("data", Kind::Ext4))?, volume);
        driver.create_with(wish("data", Kind::Ext4).size(GIB)).assert_fails(Code::AlreadyExists, "size");
        driver.create_with(wish("DATA", Kind::Ext4)).assert_fails(Code::AlreadyExists, "letter case");
        driver.create_with(class("data", Kind::Ext4, &[])).assert_fails(Code::AlreadyExists, "resource group");

        assert_eq!(cluster.changes()?.len(), changes);
        Ok(())
    })
}

#[test]
fn a_name_or_id_with_dots_reaches_no_other_object() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let kept = driver.create_with(wish("kept", Kind::Block))?;

        let odd = driver.create_with(wish("../kept", Kind::Block))?;
        assert!(odd.id.starts_with("vol-"), "{}", odd.id);
        driver.delete(&odd)?;
        for id in ["..", "other/../kept", "kept/..", "kept/0/..", "kept?x", ".*"] {
            driver.delete(&Volume::with_id(id, Kind::Block))?;
        }

        assert_eq!((driver.list()?, cluster.layout(&kept)?.as_str()), (vec![kept.id], "n1 n2 n3"));
        Ok(())
    })
}

#[test]
fn a_volume_in_use_and_a_resource_made_by_hand_are_not_deleted() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let volume = driver.filled(wish("data", Kind::Ext4))?;
        let target = driver.bring_up(&volume)?;
        cluster.call(Method::POST, "v1/resource-definitions", json!({"resource_definition": {"name": "by-hand"}}))?;
        let first_volume = json!({"volume_definition": {"size_kib": 1024}});
        cluster.call(Method::POST, "v1/resource-definitions/by-hand/volume-definitions", first_volume)?;

        driver.delete(&volume).assert_fails(Code::FailedPrecondition, "n1");
        driver.delete(&Volume::with_id("by-hand", Kind::Block)).assert_fails(Code::FailedPrecondition, "no CSI driver");
        assert!(driver.create_with(wish("by-hand", Kind::Block)).is_err());

        assert_eq!(driver.list()?, ["data"]);
        assert_eq!(cluster.names("resources")?, ["by-hand", "data"]);
        expect_payload(&target, "data")
    })
}

#[test]
fn a_proxys_404_is_not_taken_for_a_deleted_volume() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let volume = driver.create_with(wish("data", Kind::Block))?;

        for route in [".*", CHANGE] {
            cluster.inject(route, json!({"status": 404, "times": -1}))?;
            driver.delete(&volume).assert_fails(Code::Unavailable, "404");
            cluster.heal()?;
        }
        Ok(())
    })
}

#[test]
fn a_delete_while_a_node_is_down_ends_when_the_node_returns() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let volume = driver.create_with(wish("data", Kind::Block))?;
        cluster.node("n3", "down")?;

        driver.delete(&volume)?;

        assert!(driver.list()?.is_empty());
        driver.create_with(wish("data", Kind::Block)).assert_fails(Code::Aborted, "deleting an earlier data");
        cluster.node("n3", "up")?;
        assert_eq!(cluster.names("resources")?, [""; 0]);
        Ok(())
    })
}

// Mounted ext4 grows only with CAP_SYS_RESOURCE, which not every test machine gives.
test_each_kind!(a_volume_grows_while_it_is_in_use: Xfs, Block);
fn a_volume_grows_while_it_is_in_use(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let cluster = Cluster::start(sandbox)?;
    let driver = cluster.driver("bare")?;
    let volume = driver.filled(wish("data", kind))?;
    let (target, size) = (driver.bring_up(&volume)?, 2 * kind.small_size());

    assert_eq!(driver.expand(&volume, size)?.capacity_bytes, size);
    driver.node_expand(&volume, &target, size)?;

    assert!(visible_size(&target)? > kind.small_size());
    assert_eq!(driver.expand(&volume, kind.small_size())?.capacity_bytes, size);
    expect_payload(&target, "data")
}

#[test]
fn growth_waits_for_every_replica() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let volume = driver.filled(wish("data", Kind::Ext4))?;
        cluster.node("n3", "satellite-down")?;

        for _ in 0..2 {
            driver.expand(&volume, 96 * MIB).assert_fails(Code::Unavailable, "every replica");
        }
        cluster.node("n3", "up")?;

        driver.expand(&volume, 96 * MIB)?;
        assert!(visible_size(&driver.bring_up(&volume)?)? > 64 * MIB);
        Ok(())
    })
}

#[test]
fn the_condition_names_the_node_in_trouble() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let volume = driver.create_with(wish("data", Kind::Ext4))?;
        driver.bring_up(&volume)?;
        let status = || driver.get(&volume)?.status.context("no status");
        let condition = || status()?.volume_condition.context("no condition");
        assert_eq!(status()?.published_node_ids, ["n1"]);

        for (event, words) in [("satellite-down", "satellite on n3 is offline"), ("partition", "n3 lacks quorum")] {
            assert!(!condition()?.abnormal);
            cluster.node("n3", event)?;
            assert!(condition()?.abnormal && condition()?.message.contains(words), "{:?}", condition()?);
            cluster.node("n3", "up")?;
        }
        Ok(())
    })
}

#[test]
fn pages_list_each_volume_once_though_one_is_deleted_between_them() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        for name in ["v3", "v1", "v2"] {
            driver.create_with(class(name, Kind::Block, &[]))?;
        }
        let first = driver.call(ListVolumesRequest { max_entries: 2, ..Default::default() })?;

        driver.delete(&Volume::with_id("v1", Kind::Block))?;
        let second = driver.call(ListVolumesRequest { max_entries: 2, starting_token: first.next_token })?;

        let volumes = first.entries.into_iter().chain(second.entries).filter_map(|entry| entry.volume);
        assert_eq!(volumes.map(|volume| volume.volume_id).collect::<Vec<_>>(), ["v1", "v2", "v3"]);
        assert_eq!(second.next_token, "");
        Ok(())
    })
}
