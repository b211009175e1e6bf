//! Attaching and detaching, and moving a volume off a node that is lost.

use serde_json::json;

use super::cluster::*;
use crate::harness::*;

#[test]
fn a_node_without_a_replica_gets_a_diskless_one_for_as_long_as_it_is_attached() -> Result<()> {
    in_cluster(|cluster| {
        let (first, bare) = (cluster.driver("n1")?, cluster.driver("bare")?);
        let volume = first.filled(wish("data", Kind::Ext4))?;
        assert_eq!(cluster.layout(&volume)?, "n1 n2 n3");

        expect_payload(&bare.bring_up(&volume)?, "data")?;

        assert_eq!(cluster.layout(&volume)?, "n1 n2 n3 bare:diskless");
        let mark = json!({"Aux/csi-created-for": "temporary-diskless-attach"});
        assert_eq!(cluster.resource(&volume)?["replicas"]["bare"]["volume_props"], mark);
        first.detach_from(&volume, "bare").assert_fails(Code::FailedPrecondition, "bare");
        bare.take_down(&volume)?;
        bare.take_down(&volume)?;
        assert_eq!(cluster.layout(&volume)?, "n1 n2 n3");
        Ok(())
    })
}

#[test]
fn a_tiebreaker_that_was_attached_is_a_tiebreaker_again() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let volume = driver.create_with(class("data", Kind::Block, &[("autoPlace", "2")]))?;

        driver.attach_to(&volume, "BARE")?;
        assert_eq!(cluster.layout(&volume)?, "n1 n2 bare:diskless");
        for _ in 0..2 {
            driver.detach_from(&volume, "bare")?;
            assert_eq!(cluster.layout(&volume)?, "n1 n2 bare:tiebreaker");
        }

        assert_eq!(cluster.resource(&volume)?["props"]["DrbdOptions/Resource/quorum"], "majority");
        Ok(())
    })
}

#[test]
fn a_node_that_cannot_have_the_data_is_refused() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let local = driver.create_with(class("local", Kind::Ext4, &[("layerList", "storage")]))?;
        let replicated = driver.create_with(wish("data", Kind::Ext4))?;
        cluster.node("bare", "satellite-down")?;

        // LINSTOR would make it a new and empty disk.
        assert!(driver.attach_to(&local, "n2").is_err_and(|error| error.message().contains("lies on n1")));
        driver.attach_to(&replicated, "bare").assert_fails(Code::Unavailable, "OFFLINE");
        driver.attach_to(&replicated, "n9").assert_fails(Code::NotFound, "n9");

        assert_eq!([cluster.layout(&local)?, cluster.layout(&replicated)?], ["n1", "n1 n2 n3"]);
        Ok(())
    })
}

fn moves_off_a_lost_node(cluster: &Cluster, lost: &str, delays: serde_json::Value) -> Result<()> {
    let (old, new) = (cluster.driver(lost)?, cluster.driver("n2")?);
    let volume = new.create_with(wish("data", Kind::Ext4))?;
    let stale = old.bring_up(&volume)?;
    write_payload(&stale, "synced")?;

    cluster.control(&format!("nodes/{lost}/down"), delays)?;
    new.detach_from(&volume, lost)?;
    let target = new.bring_up(&volume)?;

    expect_payload(&target, "synced")?;
    write_payload(&target, "newer")?;
    cluster.node(lost, "up")?;
    assert!(write_payload(&stale, "stale").is_err());
    old.take_down(&volume)?;
    new.take_down(&volume)?;
    assert_eq!((old.mounts()?, cluster.layout(&volume)?.as_str()), (vec![], "n1 n2 n3"));
    old.expect_content(&volume, "newer")?;
    assert_eq!(cluster.state()?["two_writers"], json!([]));
    Ok(())
}

#[test]
fn a_volume_moves_off_a_lost_replica_with_no_help_from_it() -> Result<()> {
    in_cluster(|cluster| moves_off_a_lost_node(cluster, "n1", json!({})))
}

#[test]
fn a_volume_moves_off_a_lost_diskless_node_with_no_help_from_it() -> Result<()> {
    in_cluster(|cluster| moves_off_a_lost_node(cluster, "bare", json!({})))
}

#[test]
fn a_volume_moves_off_a_lost_node_that_linstor_has_not_missed_yet() -> Result<()> {
    in_cluster(|cluster| moves_off_a_lost_node(cluster, "bare", json!({"satellite_seconds": 600})))
}

#[test]
fn with_no_peers_a_new_filesystem_for_many_writers_is_refused_with_the_choices() -> Result<()> {
    in_cluster(|cluster| {
        let refusal = cluster.driver("n1")?.create_with(wish("data", Kind::Ext4).mode(Mode::MultiNodeMultiWriter));

        assert!(refusal.assert_fails(Code::InvalidArgument, "ReadWriteOnce").message().contains("--peers"));
        cluster.expect_empty()
    })
}

#[test]
fn with_no_peers_an_existing_filesystem_for_many_writers_mounts_on_one_node_at_a_time() -> Result<()> {
    in_cluster(|cluster| {
        let (first, second) = (cluster.driver("n1")?, cluster.driver("n2")?);
        let two_primaries = ("DrbdOptions/Net/allow-two-primaries", "yes");
        let volume = first.filled(wish("data", Kind::Ext4).parameter(two_primaries.0, two_primaries.1))?;
        let volume = volume.mode(Mode::MultiNodeMultiWriter);
        let early = second.prepare(&volume, "pod")?;

        first.bring_up(&volume)?;

        second.attach_to(&volume, "n2").assert_fails(Code::FailedPrecondition, "n1");
        second.call(early).assert_fails(Code::FailedPrecondition, "primary");
        first.take_down(&volume)?;
        second.expect_content(&volume, "data")?;
        assert_eq!(cluster.state()?["two_writers"], json!([]));
        Ok(())
    })
}

#[test]
fn a_block_volume_for_many_writers_allows_two_primaries_only_while_it_has_two() -> Result<()> {
    in_cluster(|cluster| {
        let (first, second) = (cluster.driver("n1")?, cluster.driver("n2")?);
        let volume = first.filled(wish("data", Kind::Block).mode(Mode::MultiNodeMultiWriter))?;
        let allowance = || {
            Ok::<_, anyhow::Error>(cluster.resource(&volume)?["props"]["DrbdOptions/Net/allow-two-primaries"].take())
        };
        let open = |target| std::fs::File::options().write(true).open(target);

        let _one = open(first.bring_up(&volume)?)?;
        let other = open(second.bring_up(&volume)?)?;

        assert_eq!(allowance()?, "yes");
        first.attach_to(&volume, "n3").assert_fails(Code::FailedPrecondition, "n1 and n2");
        drop(other);
        second.take_down(&volume)?;
        assert!(allowance()?.is_null());
        Ok(())
    })
}

#[test]
fn one_writer_stays_one_whatever_the_class_or_the_controller_allows() -> Result<()> {
    const TWO_PRIMARIES: &str = "DrbdOptions/Net/allow-two-primaries";
    in_cluster(|cluster| {
        let (first, second) = (cluster.driver("n1")?, cluster.driver("n2")?);
        let by_class = first.filled(wish("by-class", Kind::Ext4).parameter(TWO_PRIMARIES, "yes"))?;
        let by_controller = first.filled(wish("by-controller", Kind::Ext4))?;
        let everywhere = json!({"override_props": {TWO_PRIMARIES: "yes"}});
        cluster.call(reqwest::Method::POST, "v1/controller/properties", everywhere)?;

        for volume in [by_class, by_controller] {
            let target = first.bring_up(&volume)?;
            cluster.node("n1", "satellite-down")?;
            second.detach_from(&volume, "n1")?;

            second.bring_up(&volume).assert_fails(Code::FailedPrecondition, "primary");

            write_payload(&target, "the only writer")?;
            cluster.node("n1", "up")?;
        }
        assert_eq!(cluster.state()?["two_writers"], json!([]));
        Ok(())
    })
}

#[test]
fn a_node_that_was_cut_off_is_set_to_rejoin_by_itself_unless_the_class_says_otherwise() -> Result<()> {
    const CONFLICT: &str = "DrbdOptions/Net/rr-conflict";
    const OUTDATED: &str = "DrbdOptions/Resource/on-suspended-primary-outdated";
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let (old, _) = cluster.seed(Kind::Block, json!({"name": "old", "nodes": ["n1", "n2", "n3"]}))?;
        let own_way = wish("own-way", Kind::Block).parameter(CONFLICT, "disconnect");
        let own_way = driver.create_with(own_way.parameter("DrbdOptions/Resource/on-no-quorum", "suspend-io"))?;

        for (volume, set) in [(old, json!(["retry-connect", null])), (own_way, json!([null, "force-secondary"]))] {
            driver.attach_to(&volume, "n1")?;

            let props = cluster.resource(&volume)?["props"].take();
            assert_eq!(json!([props[CONFLICT], props[OUTDATED]]), set);
        }
        Ok(())
    })
}

#[test]
fn a_diskless_writer_that_reaches_one_peer_with_quorum_keeps_its_volume() -> Result<()> {
    in_cluster(|cluster| {
        let (writer, controller) = (cluster.driver("bare")?, cluster.driver("n1")?);
        let volume = controller.create_with(wish("data", Kind::Ext4))?;
        let target = writer.bring_up(&volume)?;

        cluster.control("nodes/bare/partition", json!({"from": ["n1", "n2"]}))?;
        cluster.node("n3", "satellite-down")?;

        write_payload(&target, "still has quorum")?;
        controller.detach_from(&volume, "bare").assert_fails(Code::FailedPrecondition, "bare");
        controller.attach_to(&volume, "n1").assert_fails(Code::FailedPrecondition, "bare");
        cluster.node("n3", "partition")?;
        assert!(write_payload(&target, "has lost it").is_err());
        controller.detach_from(&volume, "bare")?;
        expect_payload(&controller.bring_up(&volume)?, "still has quorum")
    })
}
