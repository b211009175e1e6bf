//! The `linstor` backend and failover, with the chart's defaults.

pub mod site;
mod writer;

use site::{DRIVER, Site, taints_of};
use writer::Writer;

use super::harness::*;

const VICTIM: &str = "microk8s";

/// Runs a command of the lab however the scenario ends, so that the next one has its three nodes.
struct Repair(&'static [&'static str]);

impl Drop for Repair {
    fn drop(&mut self) {
        if let Err(error) = LAB.call(self.0) {
            println!("{error}");
        }
    }
}

/// What the pod has synced is on the volume's device, and in no file of the node's own disk.
fn expect_writes_on_the_device(site: &Site, scene: &Scene, writer: &Writer) -> Result<()> {
    let replicas = site.resources()?[&scene.volume("data")?.name]["replicas"].take();
    ensure!(NODES.iter().all(|node| replicas[node]["diskless"] == false), "not three replicas: {replicas}");
    let device = text(&replicas[&writer.node], "/device");
    let mounted = scene.shell(&writer.pod, r#"awk '$5 == "/data" { print $3 }' /proc/self/mountinfo"#)?;
    ensure!(mounted == LAB.shell(&writer.node, &format!("stat -L -c %Hr:%Lr {device}"))?, "/data is on {mounted}");

    let line = writer.writes()?.pop().context("no write")?.line;
    LAB.shell(&writer.node, &format!("dd if={device} iflag=direct bs=1M status=none | grep -qaF '{line}'"))?;
    let strays = LAB.shell(&writer.node, "find /var -xdev -type f -name journal")?;
    ensure!(strays.is_empty(), "the node's own disk has {strays}");
    Ok(())
}

/// The nodes that have had the volume open for writing were these, one after the other.
fn expect_writers(site: &Site, scene: &Scene, nodes: &[&str]) -> Result<()> {
    let resource = site.resources()?[&scene.volume("data")?.name].take();
    let history = resource["history"].as_array().context("no history")?;
    let mut writers: Vec<_> = history.iter().map(|term| text(term, "/node")).collect();
    writers.dedup();
    ensure!(resource["two_writers"] == false && writers == nodes, "the writers were not {nodes:?}: {resource}");
    Ok(())
}

fn expect_clearing_to_empty_linstor(site: &Site, scene: &Scene) -> Result<()> {
    scene.clear()?;
    assert_eq!(site.resources()?, json!({}));
    assert_eq!(list("volumeattachments")?, [Value::Null; 0]);
    Ok(())
}

/// Takes the pod's node away with one command of the lab, and brings it back with another.
fn expect_failover_and_return(site: &Site, scene: &Scene, loss: &[&str], repair: &'static [&str]) -> Result<()> {
    let first = Writer::deploy(scene, VICTIM)?;
    expect_writes_on_the_device(site, scene, &first)?;

    let repair = Repair(repair);
    LAB.call(loss)?;

    let second = first.await_successor()?;
    let synced = first.writes()?;
    second.expect_to_continue(&synced)?;
    expect_writes_on_the_device(site, scene, &second)?;
    assert!(taints_of(VICTIM)?.contains(&format!("{DRIVER}/lost")));
    await_text("FailoverDeletedPod", || scene.kubectl(&format!("events --for pod/{}", first.pod)))?;

    drop(repair);

    site.await_in_service(VICTIM)?;
    let volume = scene.volume("data")?;
    eventually(|| {
        let mounts = volume.mounts_on(VICTIM)?;
        ensure!(mounts.is_empty(), "{VICTIM} still has {mounts:#?}");
        Ok(())
    })?;
    second.expect_to_continue(&synced)?;

    let synced = second.writes()?;
    let third = second.move_to(VICTIM)?;
    third.expect_to_continue(&synced)?;
    expect_writes_on_the_device(site, scene, &third)?;
    expect_writers(site, scene, &[VICTIM, &second.node, VICTIM])?;
    expect_clearing_to_empty_linstor(site, scene)
}

#[test]
fn a_pod_outlives_the_death_of_its_node_and_of_the_leading_controller() -> Result<()> {
    alone(|scene| {
        let site = Site::install()?;
        site.lead_from(VICTIM)?;
        assert_eq!(site.leader()?, VICTIM);
        expect_failover_and_return(&site, scene, &["destroy", VICTIM], &["revive", VICTIM])
    })
}

/// Unlike a dead node, this one returns with the old pod running and its filesystem mounted.
#[test]
fn a_node_that_was_cut_off_never_writes_its_old_data() -> Result<()> {
    alone(|scene| {
        let site = Site::install()?;
        expect_failover_and_return(&site, scene, &["network", "cut", VICTIM], &["network", "mend", VICTIM])
    })
}

#[test]
fn a_pod_stays_while_only_its_kubelet_is_down() -> Result<()> {
    alone(|scene| {
        let site = Site::install_guarded()?;
        let writer = Writer::deploy(scene, VICTIM)?;

        let repair = Repair(&["kubelet", "start", VICTIM]);
        LAB.call(&["kubelet", "stop", VICTIM])?;

        await_text("node.kubernetes.io/unreachable", || taints_of(VICTIM))?;
        let decision = format!("Volume {} stays", scene.volume("data")?.name);
        await_text(&decision, || kubectl("get events --field-selector reason=FailoverNotNeeded"))?;
        let written = writer.writes()?.len();
        eventually(|| {
            ensure!(writer.writes()?.len() > written + 25, "the pod has stopped writing");
            Ok(())
        })?;
        assert_eq!(scene.kubectl("get pods --output name")?, format!("pod/{}", writer.pod));
        assert_eq!(scene.field(&format!("pod/{}", writer.pod), ".metadata.deletionTimestamp")?, "");
        assert!(!taints_of(VICTIM)?.contains(DRIVER));

        drop(repair);
        site.await_in_service(VICTIM)?;
        expect_writers(&site, scene, &[VICTIM])?;
        expect_clearing_to_empty_linstor(&site, scene)
    })
}
