//! Two processes on one local pool, of which only one sees the mounts.

use std::fs;

use crate::harness::*;

/// It has a mount namespace of its own, which later mounts do not reach.
fn second_process(sandbox: &Sandbox, node: &Driver, mode: &str) -> Result<Driver> {
    let second = sandbox.node("second").node_id(node.node_id()).pool(node.pool());
    second.flags(["--mode", mode]).wrapper(["unshare", "--mount"]).start()
}

fn deletes_only_what_is_unmounted(sandbox: &Sandbox, mode: &str) -> Result<()> {
    let node = sandbox.driver().flags(["--mode", "node"]).start()?;
    let second = second_process(sandbox, &node, mode)?;
    let volume = second.create("data", Kind::Directory)?;
    let target = node.mount(&volume)?;
    write_payload(&target, "kept")?;

    second.delete(&volume).assert_fails(Code::FailedPrecondition, "in use");
    expect_payload(&target, "kept")?;
    node.unpublish(&volume, &target)?;
    second.delete(&volume).assert_fails(Code::FailedPrecondition, "in use");

    node.unstage(&volume)?;
    second.delete(&volume)?;
    assert_eq!(node.pool_entries("volumes")?, [""; 0]);
    Ok(())
}

#[test]
fn a_separate_controller_deletes_no_mounted_directory() -> Result<()> {
    sandbox(|sandbox| deletes_only_what_is_unmounted(sandbox, "controller"))
}

#[test]
fn a_second_whole_driver_deletes_no_mounted_directory() -> Result<()> {
    sandbox(|sandbox| deletes_only_what_is_unmounted(sandbox, "all"))
}

#[test]
fn a_starting_node_tells_the_controller_what_is_mounted_and_what_no_longer_is() -> Result<()> {
    sandbox(|sandbox| {
        let mut node = sandbox.driver().flags(["--mode", "node"]).start()?;
        let controller = second_process(sandbox, &node, "controller")?;
        let [gone, older] = ["gone", "older"].map(|name| controller.create(name, Kind::Directory));
        let (gone, older) = (gone?, older?);
        node.stage(&gone)?;
        node.kill()?;
        // As after a reboot, and as a release that left no marks would have mounted it.
        cmd!("umount", node.staging(&gone))?;
        fs::create_dir(sandbox.path("point"))?;
        cmd!("mount", "--bind", node.volume_folder(&older).join("data"), sandbox.path("point"))?;
        controller.delete(&gone).assert_fails(Code::FailedPrecondition, "restart that node's driver");

        node.restart()?;
        node.probe()?;

        controller.delete(&older).assert_fails(Code::FailedPrecondition, "in use");
        wait_until("the unmounted volume can be deleted", || Ok(controller.delete(&gone).is_ok()))
    })
}
