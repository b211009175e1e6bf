//! What Nomad and the kubelet really send, including what the specification says they will not.

use std::process::Command;

use crate::harness::proto::NodeGetInfoRequest;
use crate::harness::*;

#[test]
fn a_volumes_topology_equals_its_nodes() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let node = driver.call(NodeGetInfoRequest {})?;
        assert_eq!(node.node_id, "node-a");
        assert_eq!(node.accessible_topology, Some(node_topology("node-a")));

        for request in [
            NewVolume::new("anywhere", Kind::Directory),
            NewVolume::new("either", Kind::Directory).requisite(&["node-b", "node-a"]).preferred(&["node-b"]),
        ] {
            assert_eq!(driver.create_with(request)?.created.accessible_topology, [node_topology("node-a")]);
        }
        Ok(())
    })
}

#[test]
fn a_create_for_another_node_never_lands_here() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;

        let reply = driver.create_with(NewVolume::new("data", Kind::Directory).requisite(&["node-b"]));

        reply.assert_fails(Code::ResourceExhausted, "topology");
        assert_eq!(driver.pool_entries("volumes")?, [""; 0]);
        Ok(())
    })
}

#[test]
fn another_nodes_volume_is_refused_by_its_owners_name() -> Result<()> {
    sandbox(|sandbox| {
        let (here, there) = (sandbox.node("node-a").start()?, sandbox.node("node-b").start()?);
        here.create("data", Kind::Directory)?;
        let theirs = there.create("data", Kind::Directory)?;

        here.stage(&theirs).assert_fails(Code::FailedPrecondition, "node-b");
        here.publish(&theirs, "pod").assert_fails(Code::FailedPrecondition, "node-b");

        here.expect_nothing_attached(sandbox)
    })
}

// A running container keeps its own copy of a mount, in a namespace that the driver cannot see.
test_each_kind!(an_image_that_a_container_still_holds_gets_no_second_device: Ext4, Xfs, Btrfs);
fn an_image_that_a_container_still_holds_gets_no_second_device(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, target) = driver.mounted("data", kind)?;
    let inside = sandbox.folder("container")?;
    let script = r#"mount --bind "$0" "$1" && exec sleep infinity"#;
    let container =
        Process::spawn(Command::new("unshare").args(["--mount", "sh", "-c", script]).args([&target, &inside]))?;
    wait_until("the container has its mount", || Ok(!mounts_seen_by(container.pid(), &inside)?.is_empty()))?;

    driver.unmount(&volume)?;
    driver.delete(&volume).assert_fails(Code::FailedPrecondition, "still in use");
    expect_payload(&driver.mount(&volume)?, "data")?;
    sandbox.expect_loop_devices(1)?;

    driver.unmount(&volume)?;
    drop(container);
    driver.expect_nothing_attached(sandbox)?;
    Ok(driver.delete(&volume)?)
}

/// Nomad sends paths that exist only in the plugin's container.
#[test]
fn a_caller_that_knows_the_target_by_another_path_is_served() -> Result<()> {
    sandbox(|sandbox| {
        let (host, container) = (sandbox.folder("host")?, sandbox.folder("container")?);
        cmd!("mount", "--bind", "--make-shared", host, host)?;
        let script = r#"mount --bind "$0" "$1" && shift && exec "$@""#;
        let wrapper = ["unshare", "--mount", "--propagation", "unchanged", "sh", "-c", script];
        let driver = sandbox.driver().wrapper(wrapper).wrapper([&host, &container]).start()?;
        let on_host = Client::new(driver.socket(), &host);
        let inside = |path: &str| path.replacen(&*host.to_string_lossy(), &container.to_string_lossy(), 1);

        for kind in [Kind::Directory, Kind::Ext4, Kind::Block] {
            let volume = driver.create(&format!("{kind:?}"), kind)?;
            let target = on_host.target(&volume, "pod");
            let mut request = on_host.publish_request(&volume, &target);
            request.staging_target_path = inside(&request.staging_target_path);
            request.target_path = inside(&request.target_path);

            driver.call(request)?;

            assert_eq!(mounts_at(&target)?.len(), 1, "{kind:?}");
        }
        Ok(())
    })
}

/// Two containers can each have a pool at the same path.
#[test]
fn only_a_device_of_the_image_itself_keeps_a_volume_from_being_deleted() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (used, idle) = (driver.create("used", Kind::Block)?, driver.create("idle", Kind::Block)?);
        cmd!("losetup", "--find", driver.image(&used))?;
        let script =
            r#"mount --bind "$0" "$1" && truncate --size 1M "$1/image" && losetup --find "$1/image" && sleep 600"#;
        let mut neighbour = Command::new("unshare");
        neighbour.args(["--mount", "sh", "-c", script]).args([sandbox.folder("other")?, driver.volume_folder(&idle)]);
        let _neighbour = Process::spawn(&mut neighbour)?;
        sandbox.expect_loop_devices(2)?;

        driver.delete(&used).assert_fails(Code::FailedPrecondition, "loop device");
        Ok(driver.delete(&idle)?)
    })
}
