//! A node that starts without the pool that held its volumes.

use std::fs;

use serde_json::Value;

use super::cluster::*;
use crate::commands::{Outcome, stowage};
use crate::harness::proto::GetCapacityRequest;
use crate::harness::*;

/// Takes the pool away, and the socket's folder with the note of it, as on a machine that was installed anew.
fn lose_pool(sandbox: &Sandbox, node: &mut Driver) -> Result<()> {
    node.kill()?;
    fs::rename(node.pool(), sandbox.path("old-disk"))?;
    fs::remove_dir_all(node.socket().with_file_name(""))?;
    node.restart()
}

/// The status of doctor's check of the pools, and its fix.
fn verdict(controller: &Driver) -> Result<(String, String)> {
    let report: Value = serde_json::from_slice(&stowage(controller, ["doctor", "--output=json"]).output()?.stdout)?;
    let found = report["items"].as_array().into_iter().flatten().find(|item| item["id"] == "peers.pools");
    let text = |field| found.and_then(|item| item[field].as_str()).unwrap_or_default().to_owned();
    Ok((text("status"), text("fix")))
}

#[test]
fn a_lost_pool_is_reported_until_it_is_given_up() -> Result<()> {
    sandbox(|sandbox| {
        let ([_a, _b, mut c], mut controller) = three_and_a_controller(sandbox)?;
        let volume = controller.create_with(on("node-c", "data"))?;
        let snapshot = controller.snapshot("nightly", &volume)?;
        stowage(&controller, ["node", "forget", "node-c", "--lost-pool", "--yes"]).assert_exits(4, "none to forget");

        lose_pool(sandbox, &mut c)?;
        controller.restart()?;

        for reply in [
            controller.get(&volume).map(drop),
            controller.delete(&volume),
            controller.delete_snapshot(&snapshot),
            controller.create_with(anywhere("data")).map(drop),
            controller.create_with(on("node-c", "new")).map(drop),
            controller.create_with(anywhere("restored").restoring(&snapshot)).map(drop),
        ] {
            reply.assert_fails(Code::FailedPrecondition, "node-c has lost the pool");
        }
        controller.list().assert_fails(Code::Unavailable, "node-c has lost the pool");
        let room = GetCapacityRequest { accessible_topology: Some(node_topology("node-c")), ..Default::default() };
        assert_eq!(controller.call(room)?.available_capacity, 0);
        let elsewhere = controller.create_with(anywhere("elsewhere").preferred(&["node-c"]))?;
        assert_ne!(owner(&elsewhere), "node-c");
        let (status, fix) = verdict(&controller)?;
        assert!(status == "failure" && fix.contains("stowage node forget node-c --lost-pool"), "{status}: {fix}");

        stowage(&controller, ["node", "forget", "node-c", "--lost-pool", "--yes"]).text()?;

        controller.restart()?;
        assert_eq!(verdict(&controller)?.0, "ok");
        assert_eq!(controller.list()?, [elsewhere.id]);
        controller.get(&volume).assert_fails(Code::NotFound, "does not exist");
        controller.delete(&volume)?;
        controller.create_with(on("node-c", "data"))?;
        Ok(())
    })
}

#[test]
fn all_is_well_again_once_the_missing_disk_is_mounted() -> Result<()> {
    sandbox(|sandbox| {
        let [a, _b, mut c] = three(sandbox)?;
        let volume = a.create_with(on("node-c", "data"))?;
        write_payload(&c.mount(&volume)?, "kept")?;
        c.unmount(&volume)?;
        lose_pool(sandbox, &mut c)?;
        c.delete(&volume).assert_fails(Code::FailedPrecondition, "has lost the pool");

        cmd!("mount", "--bind", sandbox.path("old-disk"), c.pool())?;
        c.restart()?;

        assert_eq!(a.list()?, [volume.id.as_str()]);
        expect_payload(&c.mount(&volume)?, "kept")
    })
}

#[test]
fn a_wiped_pool_is_refused_by_its_node_until_it_is_started_afresh() -> Result<()> {
    sandbox(|sandbox| {
        let [a, _b, mut c] = three(sandbox)?;
        let volume = a.create_with(on("node-c", "data"))?;
        c.kill()?;
        fs::remove_dir_all(c.pool())?;
        c.restart()?;

        c.probe().assert_fails(Code::FailedPrecondition, "start-afresh");
        a.delete(&volume).assert_fails(Code::FailedPrecondition, "start-afresh");
        let (status, fix) = verdict(&a)?;
        assert!(status == "failure" && fix.contains("start-afresh"), "{status}: {fix}");

        fs::write(sandbox.folder("node-c/pool")?.join("start-afresh"), "")?;

        assert_eq!(a.list()?, [""; 0]);
        assert_eq!(verdict(&a)?.0, "ok");
        a.create_with(on("node-c", "data"))?;
        Ok(())
    })
}

#[test]
fn a_pool_that_was_empty_or_whose_node_was_forgotten_is_no_loss() -> Result<()> {
    sandbox(|sandbox| {
        let [a, mut b, mut c] = three(sandbox)?;
        a.delete(&a.create_with(on("node-b", "deleted"))?)?;
        a.create_with(on("node-c", "lost"))?;
        b.kill()?;
        fs::remove_dir_all(b.pool())?;
        b.restart()?;
        c.kill()?;
        stowage(&a, ["node", "forget", "node-c", "--yes"]).text()?;
        lose_pool(sandbox, &mut c)?;
        stowage(&a, ["node", "forget", "node-c", "--undo"]).text()?;

        wait_until("the list is whole", || Ok(a.list().is_ok()))?;
        a.create_with(on("node-b", "new"))?;
        a.create_with(on("node-c", "lost"))?;
        Ok(())
    })
}
