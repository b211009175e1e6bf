//! The stand-in's own DRBD rules, without a driver. The other tests mean something only if these hold.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use rustix::process::Signal;
use serde_json::json;

use super::cluster::*;
use crate::harness::*;

fn mount_on(cluster: &Cluster, volume: &Volume, node: &str) -> Result<PathBuf> {
    let folder = cluster.sandbox.folder(format!("on-{node}"))?;
    cmd!("mount", "--read-write", cluster.device(volume, node)?, folder)?;
    Ok(folder)
}

fn write_through(folder: &Path, text: &str) -> Result<()> {
    let mut file = File::create(folder.join("file"))?;
    file.write_all(text.as_bytes())?;
    Ok(file.sync_all()?)
}

#[test]
fn a_node_that_is_cut_off_changes_nothing_even_when_it_returns() -> Result<()> {
    in_cluster(|cluster| {
        let (volume, _) = cluster.seed(Kind::Ext4, json!({"name": "data", "nodes": ["n1", "n2", "n3"]}))?;
        let stale = mount_on(cluster, &volume, "n1")?;
        write_through(&stale, "before")?;
        assert!(mount_on(cluster, &volume, "n2").is_err());

        cluster.node("n1", "partition")?;

        assert!(write_through(&stale, "during").is_err());
        let fresh = mount_on(cluster, &volume, "n2")?;
        cluster.node("n1", "up")?;
        assert!(write_through(&stale, "after").is_err());
        cmd!("umount", stale, fresh)?;
        assert_eq!(fs::read_to_string(mount_on(cluster, &volume, "n1")?.join("file"))?, "before");
        let resource = cluster.resource(&volume)?;
        assert_eq!([0, 1, 2].map(|term| resource["history"][term]["node"].clone()), ["n1", "n2", "n1"]);
        assert_eq!(resource["two_writers"], false);
        Ok(())
    })
}

#[test]
fn no_peer_is_promoted_before_it_notices_the_loss() -> Result<()> {
    in_cluster(|cluster| {
        let (volume, _) = cluster.seed(Kind::Ext4, json!({"name": "data", "nodes": ["n1", "n2", "n3"]}))?;
        let folder = mount_on(cluster, &volume, "n1")?;

        cluster.control("nodes/n1/down", json!({"drbd_seconds": 600, "satellite_seconds": 600}))?;
        cmd!("umount", folder)?;

        assert!(mount_on(cluster, &volume, "n2").is_err());
        assert_eq!(cluster.state()?["nodes"]["n1"]["connection_status"], "ONLINE");
        Ok(())
    })
}

#[test]
fn without_quorum_a_partition_gives_two_writers_and_that_is_recorded() -> Result<()> {
    in_cluster(|cluster| {
        let no_tiebreaker = json!({"override_props": {"DrbdOptions/auto-add-quorum-tiebreaker": "False"}});
        cluster.call(reqwest::Method::POST, "v1/controller/properties", no_tiebreaker)?;
        let (volume, _) = cluster.seed(Kind::Block, json!({"name": "data", "nodes": ["n1", "n2"]}))?;
        let _first = File::options().write(true).open(cluster.device(&volume, "n1")?)?;

        cluster.node("n1", "partition")?;
        let _second = File::options().write(true).open(cluster.device(&volume, "n2")?)?;

        assert_eq!(cluster.state()?["two_writers"], json!(["data"]));
        Ok(())
    })
}

#[test]
fn a_tiebreaker_lets_a_node_keep_quorum_and_never_gain_it() -> Result<()> {
    in_cluster(|cluster| {
        let (volume, _) = cluster.seed(Kind::Block, json!({"name": "data", "nodes": ["n1", "n2"]}))?;
        let has_quorum = || Ok::<_, anyhow::Error>(cluster.resource(&volume)?["replicas"]["n2"]["quorum"] == true);
        cluster.node("n1", "down")?;
        assert!(has_quorum()?);

        cluster.node("n2", "partition")?;
        cluster.node("n2", "up")?;

        assert!(!has_quorum()?);
        cluster.node("n1", "up")?;
        assert!(has_quorum()?);
        Ok(())
    })
}

#[test]
fn a_stand_in_that_is_stopped_leaves_no_loop_device() -> Result<()> {
    in_cluster(|cluster| {
        cluster.seed(Kind::Block, json!({"name": "data", "nodes": ["n1", "n2", "n3"]}))?;
        cluster.sandbox.expect_loop_devices(3)?;

        cluster.process.signal(Signal::TERM)?;

        cluster.sandbox.expect_loop_devices(0)
    })
}
