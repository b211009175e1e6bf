//! Nodes that are dead, stopped or gone for good.

use rustix::process::Signal;

use super::cluster::*;
use crate::harness::proto::{DeleteVolumeRequest, ListVolumesRequest};
use crate::harness::*;

#[test]
fn a_dead_node_fails_only_the_calls_that_need_it_until_it_is_back() -> Result<()> {
    sandbox(|sandbox| {
        let [a, b, mut c] = three(sandbox)?;
        let volume = a.create_with(on("node-c", "data"))?;
        let snapshot = a.snapshot("before", &volume)?;
        c.kill()?;

        // One has met the dead node and the other never has.
        for asked in [&a, &b] {
            asked.delete(&volume).assert_fails(Code::Unavailable, "node-c");
            asked.delete_snapshot(&snapshot).assert_fails(Code::Unavailable, "node-c");
            asked.get(&volume).assert_fails(Code::Unavailable, "node-c");
            asked.create_with(on("node-c", "more")).assert_fails(Code::Unavailable, "node-c");
            asked.list().assert_fails(Code::Unavailable, "incomplete");
            asked.list_snapshots().assert_fails(Code::Unavailable, "incomplete");
            asked.probe()?;
            asked.delete(&asked.create_with(anywhere("elsewhere").preferred(&["node-c"]))?)?;
        }

        c.restart()?;
        assert_eq!(b.list()?, [volume.id.as_str()]);
        a.delete(&volume)?;
        assert_eq!(stored(&[a, b, c])?, 0);
        Ok(())
    })
}

#[test]
fn calls_to_a_stopped_node_end_and_hold_up_no_other() -> Result<()> {
    sandbox(|sandbox| {
        let [a, _b, c] = three(sandbox)?;
        let volume = a.create_with(on("node-c", "data"))?;
        c.signal(Signal::STOP)?;

        let delete = a.spawn(DeleteVolumeRequest { volume_id: volume.id.clone(), ..Default::default() });
        let list = a.spawn(ListVolumesRequest::default());
        a.create_with(on("node-b", "placed"))?;
        assert!(!delete.is_finished());
        assert_ne!(owner(&a.create_with(anywhere("unplaced").preferred(&["node-c"]))?), "node-c");
        delete.wait().assert_fails(Code::Unavailable, "node-c");
        list.wait().assert_fails(Code::Unavailable, "incomplete");

        c.signal(Signal::CONT)?;
        a.delete(&volume)?;
        assert_eq!(a.list()?.len(), 2);
        Ok(())
    })
}

#[test]
fn the_volumes_of_a_forgotten_node_count_as_deleted_only_while_it_is_away() -> Result<()> {
    sandbox(|sandbox| {
        let [a, b, mut c] = three(sandbox)?;
        let [reached, lost] = ["reached", "lost"].map(|name| a.create_with(on("node-c", name)));
        let other = a.create_with(on("node-b", "other"))?;
        let forgetful = controller(sandbox)?.flags(["--forget-nodes", "node-c"]).start()?;
        forgetful.delete(&reached?)?;
        assert_eq!(c.pool_entries("volumes")?.len(), 1);
        assert_ne!(owner(&forgetful.create_with(anywhere("new").preferred(&["node-c"]))?), "node-c");

        c.kill()?;
        forgetful.delete(&lost?)?;
        assert_eq!(forgetful.list()?.len(), 2);
        drop(b);
        forgetful.delete(&other).assert_fails(Code::Unavailable, "node-b");

        let (status, log) = c.settings().flags(["--forget-nodes", "node-c"]).run_to_exit()?;
        assert!(!status.success() && log.contains("is in --forget-nodes"), "{log}");
        Ok(())
    })
}

#[test]
fn a_copy_of_a_forgotten_nodes_volume_is_refused_for_good() -> Result<()> {
    sandbox(|sandbox| {
        let [a, _b, mut c] = three(sandbox)?;
        let volume = a.create_with(on("node-c", "data"))?;
        c.kill()?;
        a.snapshot("copy", &volume).assert_fails(Code::Unavailable, "node-c");

        let controller = controller(sandbox)?.flags(["--forget-nodes", "node-c"]).start()?;

        controller.snapshot("copy", &volume).assert_fails(Code::NotFound, "does not exist");
        controller.create_with(anywhere("clone").cloning(&volume)).assert_fails(Code::NotFound, "does not exist");
        Ok(())
    })
}

#[test]
fn a_refusal_says_that_nothing_was_made_only_if_the_node_looked() -> Result<()> {
    sandbox(|sandbox| {
        let [a, _b, _c] = three(sandbox)?;

        let full = a.create_with(on("node-b", "huge").size(1 << 60)).assert_fails(Code::ResourceExhausted, "free");
        let absent = a.create_with(on("node-z", "data")).assert_fails(Code::ResourceExhausted, "topology");

        assert!(full.metadata().contains_key("stowage-nothing-made"));
        assert!(!absent.metadata().contains_key("stowage-nothing-made"));
        Ok(())
    })
}
