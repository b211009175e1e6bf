//! The shared filesystem is not mounted, goes away, dies or hangs on one node.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::process::Signal;

use super::site::{Site, test_on};
use crate::commands::{Outcome, stowage};
use crate::harness::*;

/// Probe, a change and the volume's condition all give the cause.
fn expect_reported(node: &Driver, volume: &Volume, target: &Path, cause: &str) -> Result<()> {
    node.probe().assert_fails(Code::FailedPrecondition, cause);
    node.create("new", Kind::Directory).assert_fails(Code::FailedPrecondition, cause);
    node.delete(volume).assert_fails(Code::FailedPrecondition, cause);
    let condition = node.stats(volume, target)?.volume_condition.context("no condition")?;
    assert!(condition.abnormal && condition.message.contains(cause), "{condition:?}");
    Ok(())
}

fn expect_recovery(node: &Driver, other: &Driver, volume: &Volume) -> Result<()> {
    wait_until("the node is healthy", || Ok(node.probe().is_ok()))?;
    wait_until("its claims are withdrawn", || Ok(other.pool_entries("claims")?.is_empty()))?;
    expect_payload(&node.mount(volume)?, "data")?;
    node.unmount(volume)?;
    Ok(other.delete(volume)?)
}

test_on!(a_node_that_starts_without_the_filesystem_waits_for_it: Bind, Bindfs);
fn a_node_that_starts_without_the_filesystem_waits_for_it(site: &mut Site) -> Result<()> {
    site.unmount("node-a")?;
    let [a, b, _c] = site.start()?;
    let (volume, _) = b.mounted("data", Kind::Directory)?;

    a.probe().assert_fails(Code::FailedPrecondition, "not mounted");
    a.create("new", Kind::Directory).assert_fails(Code::FailedPrecondition, "not mounted");
    a.stage(&volume).assert_fails(Code::FailedPrecondition, "not mounted");
    a.delete(&volume).assert_fails(Code::FailedPrecondition, "not mounted");
    assert!(is_bare(a.pool())?);

    site.mount("node-a")?;
    b.unmount(&volume)?;
    expect_payload(&a.mount(&volume)?, "data")
}

test_on!(a_plain_folder_becomes_a_pool_only_when_asked: Bind);
fn a_plain_folder_becomes_a_pool_only_when_asked(site: &mut Site) -> Result<()> {
    let folder = site.sandbox.folder("plain")?;
    let node = site.node("node-a").pool(&folder).start()?;
    node.probe().assert_fails(Code::FailedPrecondition, "start-afresh");

    fs::write(folder.join("start-afresh"), "")?;

    node.create("data", Kind::Directory)?;
    assert!(!folder.join("start-afresh").exists());
    Ok(())
}

test_on!(an_unmounted_filesystem_is_reported_and_nothing_is_written_beneath: Bind, Bindfs, Gluster);
fn an_unmounted_filesystem_is_reported_and_nothing_is_written_beneath(site: &mut Site) -> Result<()> {
    let [mut a, b, _c] = site.start()?;
    let (volume, target) = a.mounted("data", Kind::Directory)?;

    site.unmount("node-a")?;

    expect_reported(&a, &volume, &target, "not mounted")?;
    a.restart()?;
    expect_reported(&a, &volume, &target, "not mounted")?;
    a.unmount(&volume)?;
    assert!(is_bare(a.pool())? && a.mounts()?.is_empty());
    site.mount("node-a")?;
    expect_recovery(&a, &b, &volume)
}

test_on!(no_pool_is_made_beneath_a_filesystem_that_goes_while_a_node_waits_for_the_lock: Bind);
fn no_pool_is_made_beneath_a_filesystem_that_goes_while_a_node_waits_for_the_lock(site: &mut Site) -> Result<()> {
    let locks = File::create(site.export().join("locks"))?;
    fcntl_lock(&locks, FlockOperation::LockExclusive)?;
    let node = site.node("node-a").start()?;
    let probe = node.spawn(proto::ProbeRequest {});
    // Nothing shows the wait from outside. It begins within milliseconds and lasts for seconds.
    std::thread::sleep(Duration::from_secs(1));
    assert!(!probe.is_finished());

    site.unmount("node-a")?;

    probe.wait().assert_fails(Code::FailedPrecondition, "not mounted");
    assert!(!node.pool().join("pool.json").exists());
    Ok(())
}

test_on!(a_dead_filesystem_is_reported_and_its_volumes_are_unmounted: Bindfs, Gluster);
fn a_dead_filesystem_is_reported_and_its_volumes_are_unmounted(site: &mut Site) -> Result<()> {
    let [a, b, _c] = site.start()?;
    let (volume, target) = a.mounted("data", Kind::Directory)?;

    site.signal_client("node-a", Signal::KILL)?;

    expect_reported(&a, &volume, &target, "not connected")?;
    a.unmount(&volume)?;
    assert_eq!(a.mounts()?, []);
    site.unmount("node-a")?;
    assert!(is_bare(a.pool())?);
    site.mount("node-a")?;
    expect_recovery(&a, &b, &volume)
}

test_on!(images_come_back_after_a_dead_filesystem_is_mounted_anew: Gluster);
fn images_come_back_after_a_dead_filesystem_is_mounted_anew(site: &mut Site) -> Result<()> {
    let [a, b, _c] = site.start()?;
    for kind in [Kind::Ext4, Kind::Block] {
        let (volume, _) = a.mounted("data", kind)?;

        site.signal_client("node-a", Signal::KILL)?;

        a.unmount(&volume)?;
        site.unmount("node-a")?;
        site.mount("node-a")?;
        expect_recovery(&a, &b, &volume)?;
    }
    a.expect_nothing_attached(site.sandbox)
}

test_on!(a_hung_filesystem_is_reported_and_its_volumes_are_unmounted: Bindfs, Gluster);
fn a_hung_filesystem_is_reported_and_its_volumes_are_unmounted(site: &mut Site) -> Result<()> {
    let [a, b, c] = site.start()?;
    let (volume, target) = a.mounted("data", Kind::Directory)?;

    site.signal_client("node-a", Signal::STOP)?;

    expect_reported(&a, &volume, &target, "does not answer")?;
    a.unmount(&volume)?;
    assert_eq!(a.mounts()?, []);
    // Its claim stands, as it may have writes that it has yet to send.
    c.stage(&volume).assert_fails(Code::FailedPrecondition, "on node node-a");
    stowage(&c, ["node", "release", "node-a", "--yes"]).text()?;
    expect_payload(&c.mount(&volume)?, "data")?;
    c.unmount(&volume)?;
    site.signal_client("node-a", Signal::CONT)?;
    expect_recovery(&a, &b, &volume)
}
