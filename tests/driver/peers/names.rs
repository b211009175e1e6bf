//! One name gives one volume, whichever node is down.

use std::fs;

use super::cluster::*;
use crate::harness::*;

#[test]
fn a_repeat_makes_no_second_volume_with_any_one_node_down_and_new_names_go_on() -> Result<()> {
    sandbox(|sandbox| {
        let (mut nodes, mut controller) = three_and_a_controller(sandbox)?;
        let wishes: Vec<_> = (0..9).map(|n| anywhere(&format!("v{n}")).preferred(&[NODES[n % 3]])).collect();
        let made = wishes.iter().map(|wish| controller.create_with(wish.clone())).collect::<Reply<Vec<_>>>()?;
        // Nothing may rest on what a process has in memory.
        nodes.iter_mut().try_for_each(Driver::restart)?;

        for (index, down) in NODES.into_iter().enumerate() {
            nodes[index].kill()?;
            controller.restart()?;
            for (wish, volume) in wishes.iter().zip(&made) {
                match owner(volume) == down {
                    true => drop(controller.create_with(wish.clone()).assert_fails(Code::Unavailable, down)),
                    false => assert_eq!(controller.create_with(wish.clone())?, *volume),
                }
            }
            controller.create_with(anywhere(&format!("without-{down}")).preferred(&[down]))?;
            assert_eq!(stored(&nodes)?, made.len() + index + 1);
            nodes[index].restart()?;
        }
        Ok(())
    })
}

#[test]
fn a_name_made_while_one_node_was_down_is_kept_while_another_is() -> Result<()> {
    sandbox(|sandbox| {
        let (mut nodes, controller) = three_and_a_controller(sandbox)?;
        controller.create_with(anywhere("first"))?;
        nodes[0].kill()?;
        controller.create_with(anywhere("data").preferred(&["node-c"]))?;
        nodes[2].kill()?;
        nodes[0].restart()?;

        controller.create_with(anywhere("data")).assert_fails(Code::Unavailable, "node-c");
        nodes[1].kill()?;
        controller.create_with(anywhere("data")).assert_fails(Code::Unavailable, "node-");

        assert_eq!(stored(&nodes)?, 2);
        Ok(())
    })
}

#[test]
fn without_a_majority_only_a_request_for_one_node_is_met() -> Result<()> {
    sandbox(|sandbox| {
        let [a, mut b, mut c] = three(sandbox)?;
        let first = a.create_with(on("node-a", "first"))?;
        b.kill()?;
        c.kill()?;

        a.create_with(anywhere("data")).assert_fails(Code::Unavailable, "no more than half of the nodes answer");

        a.create_with(on("node-a", "data"))?;
        a.create_with(anywhere("clone").cloning(&first))?;
        a.snapshot("copy", &first)?;
        assert_eq!(a.create_with(anywhere("first"))?, first);
        Ok(())
    })
}

#[test]
fn a_new_cluster_makes_volumes_before_its_last_node_has_started() -> Result<()> {
    sandbox(|sandbox| {
        let nodes = [node(sandbox, 0)?.start()?, node(sandbox, 1)?.start()?];
        nodes[0].create_with(anywhere("data"))?;
        assert_eq!(stored(&nodes)?, 1);
        Ok(())
    })
}

#[test]
fn volumes_from_before_the_catalogs_are_kept_to_their_names_too() -> Result<()> {
    sandbox(|sandbox| {
        let (mut nodes, mut controller) = three_and_a_controller(sandbox)?;
        let wish = anywhere("data").preferred(&["node-c"]);
        controller.create_with(wish.clone())?;
        controller.kill()?;
        for node in &mut nodes {
            node.kill()?;
            let file = node.pool().join("pool.json");
            let marker: serde_json::Value = serde_json::from_slice(&fs::read(&file)?)?;
            fs::write(
                file,
                serde_json::json!({ "format": 1, "id": marker["id"], "node": marker["node"] }).to_string(),
            )?;
            cmd!("rm", "-rf", node.pool().join("peers"))?;
        }
        nodes[..2].iter_mut().try_for_each(Driver::restart)?;
        controller.restart()?;
        controller.create_with(wish.clone()).assert_fails(Code::Unavailable, "do not know all that another holds");

        nodes[2].restart()?;
        controller.create_with(on("node-a", "first"))?;
        nodes[2].kill()?;

        controller.create_with(wish).assert_fails(Code::Unavailable, "node-c");
        controller.create_with(anywhere("second"))?;
        assert_eq!(stored(&nodes)?, 3);
        Ok(())
    })
}

#[test]
fn a_different_request_for_a_name_in_use_is_refused_after_every_restart() -> Result<()> {
    sandbox(|sandbox| {
        let mut nodes = three(sandbox)?;
        let (data, other) = (nodes[0].create_with(on("node-b", "data"))?, nodes[0].create_with(on("node-c", "other"))?);
        nodes[0].snapshot("nightly", &data)?;
        nodes.iter_mut().try_for_each(Driver::restart)?;
        let asked = &nodes[0];

        asked.create_with(on("node-c", "data")).assert_fails(Code::AlreadyExists, "topology");
        asked
            .create_with(anywhere("data").requisite(&["node-a", "node-c"]))
            .assert_fails(Code::AlreadyExists, "topology");
        asked.create_with(anywhere("data").cloning(&other)).assert_fails(Code::AlreadyExists, "source");
        asked.snapshot("nightly", &other).assert_fails(Code::AlreadyExists, "source");

        assert_eq!((stored(&nodes)?, asked.list_snapshots()?.len()), (2, 1));
        Ok(())
    })
}

#[test]
fn different_requests_for_one_name_at_once_make_one_volume_at_most() -> Result<()> {
    sandbox(|sandbox| {
        let nodes = three(sandbox)?;
        for number in 0..10 {
            let (name, before) = (format!("v{number}"), stored(&nodes)?);
            let calls = nodes.each_ref().map(|node| node.spawn(on(node.node_id(), &name).request));
            let made = calls.map(Pending::wait).iter().filter(|reply| reply.is_ok()).count();
            assert!(made <= 1, "{name} was made {made} times");
            assert_eq!(stored(&nodes)?, before + made);
            // Those that gave way have left nothing to hold up the next call.
            nodes[0].create_with(anywhere(&name))?;
            assert_eq!(stored(&nodes)?, before + 1);
        }
        Ok(())
    })
}

#[test]
fn a_name_that_was_allowed_on_some_nodes_is_placed_afresh_after_a_delete() -> Result<()> {
    sandbox(|sandbox| {
        let [a, _b, _c] = three(sandbox)?;
        for name in ["v0", "v1", "v2", "v3", "v4", "v5"] {
            for node in &NODES[1..] {
                let volume = a.create_with(anywhere(name).requisite(&NODES[1..]).preferred(&[node]))?;
                assert_eq!(owner(&volume), *node);
                a.delete(&volume)?;
            }
        }
        Ok(())
    })
}

#[test]
fn a_pool_out_of_inodes_stops_no_create_on_another_and_hides_no_name() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "tmpfs", 64 * MIB)?;
        cmd!("mount", "-o", "remount,nr_inodes=200", disk.path())?;
        let [_a, mut b] = [node(sandbox, 0)?.pool(disk.path()).start()?, node(sandbox, 1)?.start()?];
        let mut c = node(sandbox, 2)?.start()?;
        b.create_with(on("node-b", "first"))?;
        while fs::write(disk.path().join(fastrand::u64(..).to_string()), "").is_ok() {}
        b.kill()?;

        let wish = anywhere("data").preferred(&["node-c"]);
        c.create_with(wish.clone())?;

        c.kill()?;
        b.restart()?;
        b.create_with(wish).assert_fails(Code::Unavailable, "do not know all that another holds");
        Ok(())
    })
}
