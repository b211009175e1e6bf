//! Nodes that join, leave, move or share a name while the controller runs.

use std::fs;

use super::cluster::*;
use crate::commands::{Outcome, stowage};
use crate::harness::*;

/// `publish` makes these addresses the controller's peers.
fn follows_its_roster(sandbox: &Sandbox, controller: &Driver, publish: impl Fn(&[&str]) -> Result<()>) -> Result<()> {
    let [_a, _b, mut c] = three(sandbox)?;
    publish(&["127.0.0.11", "127.0.0.12"])?;
    controller.create_with(on("node-c", "data")).assert_fails(Code::ResourceExhausted, "node-a, node-b");

    publish(&["127.0.0.11", "127.0.0.12", "127.0.0.13"])?;
    let volume = controller.create_with(on("node-c", "data"))?;

    // An empty node leaves for good, and one with a volume is missed.
    c.kill()?;
    publish(&["127.0.0.11"])?;
    controller.list().assert_fails(Code::Unavailable, "node-c");
    controller.delete(&volume).assert_fails(Code::Unavailable, "node-c");

    let _moved = member(sandbox, "node-c")?.flags(["--peer-listen", "127.0.0.14"]).start()?;
    publish(&["127.0.0.11", "127.0.0.14"])?;
    controller.get(&volume)?;
    assert_eq!(controller.list()?, [volume.id]);
    assert_ne!(owner(&controller.create_with(anywhere("more").preferred(&["node-b"]))?), "node-b");
    Ok(())
}

#[test]
fn nodes_join_leave_and_move_through_a_file() -> Result<()> {
    sandbox(|sandbox| {
        let file = sandbox.path("peers");
        replace(&file, "# none yet\r\n")?;
        let controller = bare_controller(sandbox)?.env("STOWAGE_PEERS_FILE", &file).start()?;
        controller.list().assert_fails(Code::Unavailable, "knows no peer");
        controller.create_with(anywhere("data")).assert_fails(Code::Unavailable, "knows no peer");
        replace(&file, "https://node-a")?;
        controller.list().assert_fails(Code::Unavailable, "is no peer address");

        follows_its_roster(sandbox, &controller, |addresses| replace(&file, &addresses.join("\r\n")))
    })
}

#[test]
fn nodes_join_leave_and_move_through_a_dns_name() -> Result<()> {
    sandbox(|sandbox| {
        for (name, content) in [("hosts", ""), ("host.conf", "multi on\n"), ("nsswitch.conf", "hosts: files\n")] {
            fs::write(sandbox.path(name), content)?;
            cmd!("mount", "--bind", sandbox.path(name), format!("/etc/{name}"))?;
        }
        let controller = bare_controller(sandbox)?.flags(["--peers", "Stowage.Test"]).start()?;
        controller.list().assert_fails(Code::Unavailable, "stowage.test");

        follows_its_roster(sandbox, &controller, |addresses| {
            let lines: Vec<_> = addresses.iter().map(|address| format!("{address} stowage.test\n")).collect();
            Ok(fs::write(sandbox.path("hosts"), lines.concat())?)
        })
    })
}

#[test]
fn two_nodes_with_one_id_are_refused_until_one_is_renamed() -> Result<()> {
    sandbox(|sandbox| {
        let [a, b, mut c] = three(sandbox)?;
        let volume = a.create_with(on("node-b", "data"))?;
        c.kill()?;
        let mut namesake = node(sandbox, 2)?.node_id("node-b").pool(sandbox.path("other-pool")).start()?;
        let fresh = controller(sandbox)?.start()?;

        for asked in [&namesake, &fresh, &b] {
            asked.delete(&volume).assert_fails(Code::FailedPrecondition, "both call themselves node-b");
            asked.list().assert_fails(Code::Unavailable, "both call themselves node-b");
        }

        namesake.kill()?;
        c.restart()?;
        fresh.get(&volume)?;
        assert_eq!(b.list()?, [volume.id]);
        Ok(())
    })
}

#[test]
fn a_node_of_another_driver_is_not_taken_for_a_peer() -> Result<()> {
    sandbox(|sandbox| {
        let _nodes = three(sandbox)?;
        let other = controller(sandbox)?.flags(["--driver-name", "fast.stowage.csi"]).start()?;
        other.create_with(anywhere("data")).assert_fails(Code::Unavailable, "serves the driver local.stowage.csi");
        Ok(())
    })
}

#[test]
fn a_broken_peers_file_gives_no_twin_and_no_partial_list() -> Result<()> {
    sandbox(|sandbox| {
        let file = sandbox.path("peers");
        replace(&file, &ADDRESSES[..2].join("\n"))?;
        let start = |index| node_with_peers_in(sandbox, index, &file)?.start();
        let (a, b) = (start(0)?, start(1)?);
        assert_eq!(b.list()?, [""; 0]);
        let volume = a.create_with(on(NODES[0], "data"))?;

        for broken in ["http://typo", ""] {
            replace(&file, broken)?;
            b.create_with(anywhere("data")).assert_fails(Code::Unavailable, "peer");
        }

        // Node b may last have heard that node a is empty.
        replace(&file, ADDRESSES[1])?;
        assert_eq!(b.list()?, [volume.id]);
        replace(&file, "")?;
        b.list().assert_fails(Code::Unavailable, "incomplete");
        Ok(())
    })
}

#[test]
fn a_node_that_listens_on_any_address_is_reached_in_both_families() -> Result<()> {
    sandbox(|sandbox| {
        let node = member(sandbox, "node-a")?.flags(["--peer-listen", ":9810"]).start()?;
        let volume = node.create_with(anywhere("data"))?;
        for address in ["127.0.0.1", "[::1]"] {
            let controller = bare_controller(sandbox)?.flags(["--peers", address]).start()?;
            controller.get(&volume)?;
        }
        Ok(())
    })
}

#[test]
fn a_node_that_leaves_with_data_is_missed_across_restarts_until_it_is_forgotten() -> Result<()> {
    sandbox(|sandbox| {
        let file = sandbox.path("peers");
        replace(&file, &ADDRESSES.join("\n"))?;
        let start = |index| node_with_peers_in(sandbox, index, &file)?.start();
        let [mut a, mut b, mut c] = [start(0)?, start(1)?, start(2)?];
        let volume = a.create_with(on("node-c", "data"))?;

        c.kill()?;
        replace(&file, &ADDRESSES[..2].join("\n"))?;
        a.restart()?;
        b.restart()?;

        for asked in [&a, &b] {
            asked.list().assert_fails(Code::Unavailable, "node-c");
            asked.list_snapshots().assert_fails(Code::Unavailable, "node-c");
            asked.delete(&volume).assert_fails(Code::Unavailable, "node-c");
            asked.create_with(anywhere("data")).assert_fails(Code::Unavailable, "node-c");
            asked.create_with(on("node-a", "data")).assert_fails(Code::Unavailable, "node-c");
            stowage(asked, ["volume", "list"]).assert_exits(5, "node-c");
        }
        assert!(stowage(&b, ["node", "list"]).text()?.contains("node-c  down"));
        let other = a.create_with(anywhere("other"))?;

        stowage(&b, ["node", "forget", "node-c", "--yes"]).text()?;

        assert_eq!(a.list()?, [other.id]);
        a.delete(&volume)?;
        assert_ne!(owner(&a.create_with(anywhere("data"))?), "node-c");
        Ok(())
    })
}

#[test]
fn a_node_that_leaves_empty_is_not_missed() -> Result<()> {
    sandbox(|sandbox| {
        let ([_a, _b, mut c], mut first) = three_and_a_controller(sandbox)?;
        first.delete(&first.create_with(on("node-c", "deleted"))?)?;
        first.create_with(on("node-c", "refused").size(1 << 60)).assert_fails(Code::ResourceExhausted, "free");
        c.kill()?;
        first.kill()?;

        let second = bare_controller(sandbox)?.flags(["--peers", &ADDRESSES[..2].join(",")]).start()?;

        wait_until("the list is whole", || Ok(second.list().is_ok()))
    })
}

#[test]
fn a_forgotten_node_that_is_still_listed_stops_no_list() -> Result<()> {
    sandbox(|sandbox| {
        let ([_a, _b, mut c], mut controller) = three_and_a_controller(sandbox)?;
        controller.create_with(on("node-c", "data"))?;
        c.kill()?;
        stowage(&controller, ["node", "forget", "node-c", "--yes"]).text()?;

        controller.restart()?;

        assert_eq!(controller.list()?, [""; 0]);
        Ok(())
    })
}

#[test]
fn a_node_that_missed_an_undo_does_not_bring_the_forgetting_back() -> Result<()> {
    sandbox(|sandbox| {
        let ([_a, mut b, mut c], mut controller) = three_and_a_controller(sandbox)?;
        let volume = controller.create_with(on("node-c", "data"))?;
        c.kill()?;
        stowage(&controller, ["node", "forget", "node-c", "--yes"]).text()?;
        b.kill()?;
        stowage(&controller, ["node", "forget", "node-b", "--yes"]).text()?;
        c.restart()?;
        stowage(&controller, ["node", "forget", "node-c", "--undo"]).text()?;

        c.kill()?;
        b.restart()?;
        controller.restart()?;

        controller.delete(&volume).assert_fails(Code::Unavailable, "node-c");
        wait_until("the old record is gone", || Ok(!b.pool().join("forgotten@node-c").exists()))
    })
}

#[test]
fn a_node_that_knows_no_peers_keeps_the_catalogs_that_a_controller_gave_it() -> Result<()> {
    sandbox(|sandbox| {
        let start = |index: usize| member(sandbox, NODES[index])?.flags(["--peer-listen", ADDRESSES[index]]).start();
        let nodes = [start(0)?, start(1)?, start(2)?];
        controller(sandbox)?.start()?.create_with(on("node-a", "data"))?;

        // This has it go through its catalogs at once, as it otherwise does in the background.
        stowage(&nodes[0], ["node", "forget", "gone", "--undo"]).text()?;

        let catalogs = nodes[0].pool_entries("peers")?;
        assert_eq!(catalogs.iter().filter_map(|name| Some(name.split_once('@')?.0)).collect::<Vec<_>>(), NODES);
        Ok(())
    })
}
