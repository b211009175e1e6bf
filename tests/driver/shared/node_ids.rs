//! Two machines never share a node id: each would take the other's claims for stale ones of its own.

use std::fs;

use super::site::{Site, cut_power, test_on};
use crate::commands::{Outcome, stowage};
use crate::harness::*;

/// A driver named `node-a` that runs in the folder of `home`, sees none of the other machine's mounts, and has its own
/// machine id. The test sees none of its mounts either.
fn twin(site: &Site, home: &str, machine_id: &str) -> Result<DriverBuilder> {
    let id = site.sandbox.path(format!("{home}-machine-id"));
    fs::write(&id, machine_id)?;
    let script = r#"findmnt -lno TARGET | grep /kubelet/ | tac | xargs -r umount
        mount -t tmpfs etc /etc; cp "$1" /etc/machine-id; shift; exec "$@""#;
    Ok(site.node(home).node_id("node-a").wrapper(["unshare", "--mount", "sh", "-ec", script, "sh"]).wrapper([id]))
}

test_on!(the_second_machine_is_refused_while_the_first_runs: Bindfs, Gluster);
fn the_second_machine_is_refused_while_the_first_runs(site: &mut Site) -> Result<()> {
    let (first, other) = (site.node("node-a").start()?, site.node("node-c").start()?);
    let (volume, target) = first.mounted("data", Kind::Directory)?;

    let second = twin(site, "node-b", "")?.start()?;

    second.probe().assert_fails(Code::FailedPrecondition, "another machine is running as node node-a");
    second.delete(&volume).assert_fails(Code::FailedPrecondition, "--node-id");
    let report = String::from_utf8(stowage(&second, ["doctor"]).output()?.stdout)?;
    assert!(report.contains("another machine is running as node node-a"), "{report}");
    second.stage(&volume).assert_fails(Code::FailedPrecondition, "--node-id");
    other.delete(&volume).assert_fails(Code::FailedPrecondition, "on node node-a");
    expect_payload(&target, "data")?;
    first.use_once("more", Kind::Directory)
}

test_on!(of_two_machines_that_start_at_once_one_is_refused: Bindfs);
fn of_two_machines_that_start_at_once_one_is_refused(site: &mut Site) -> Result<()> {
    let builders = [site.node("node-a"), site.node("node-b").node_id("node-a")];

    let starts = builders.map(|builder| std::thread::spawn(|| builder.start()));

    let [first, second] = starts.map(|start| start.join().expect("no panic"));
    let nodes = [first?, second?];
    assert_eq!(nodes.iter().filter(|node| node.probe().is_ok()).count(), 1);
    Ok(())
}

test_on!(a_replacement_waits_until_the_mounts_of_a_silent_machine_are_released: Bindfs);
fn a_replacement_waits_until_the_mounts_of_a_silent_machine_are_released(site: &mut Site) -> Result<()> {
    let mut first = twin(site, "node-a", "first")?.start()?;
    let volume = first.create("data", Kind::Directory)?;
    first.stage(&volume)?;
    first.kill()?;

    let second = twin(site, "node-b", "second")?.start()?;

    second.delete(&volume).assert_fails(Code::FailedPrecondition, "stowage node release node-a");
    stowage(&second, ["node", "release", "node-a", "--yes"]).text()?;
    wait_until("the replacement is accepted", || Ok(second.probe().is_ok()))?;
    Ok(second.delete(&volume)?)
}

test_on!(a_machine_that_has_rebooted_takes_its_id_back: Bindfs);
fn a_machine_that_has_rebooted_takes_its_id_back(site: &mut Site) -> Result<()> {
    let [mut a, b, _c] = site.start()?;
    let (volume, _) = a.mounted("data", Kind::Directory)?;
    cut_power(&mut a)?;
    let boot_id = site.sandbox.path("boot-id");
    fs::write(&boot_id, "another boot")?;
    cmd!("mount", "--bind", boot_id, "/proc/sys/kernel/random/boot_id")?;

    a.restart()?;

    a.probe()?;
    wait_until("its old claims are withdrawn", || Ok(b.stage(&volume).is_ok()))
}
