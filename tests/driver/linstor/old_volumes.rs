//! Volumes and snapshots that releases of the upstream driver made, and its command line.

use std::fs;

use reqwest::Method;
use serde_json::json;

use super::cluster::*;
use crate::harness::proto::*;
use crate::harness::*;

#[test]
fn a_volume_of_any_release_mounts_grows_restores_and_is_deleted() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("bare")?;
        for release in ["0.9.0", "1.6.0", "1.12.0"] {
            let seed = json!({
                "name": "pvc-1", "release": release, "nodes": ["n1", "n2", "n3"], "attached": ["bare"],
                "files": {"file": release}, "parameters": {"mountOpts": "noatime"}, "snapshots": ["snapshot-1"],
            });
            let (volume, ids) = cluster.seed(Kind::Ext4, seed)?;
            let snapshot = Snapshot { snapshot_id: ids[0].clone(), ..Default::default() };
            assert_eq!(driver.list()?, ["pvc-1"]);

            driver.expand(&volume, 96 * MIB)?;
            // Upstream attached it, and its older releases gave no context.
            let target = driver.target(&volume, "pod");
            let request = driver.publish_request(&volume, &target);
            driver.call(NodePublishVolumeRequest { staging_target_path: String::new(), ..request })?;

            assert_eq!(fs::read_to_string(target.join("file"))?, release);
            assert!(mounts_at(&target)?[0].has_option("noatime") && visible_size(&target)? > 64 * MIB);
            driver.take_down(&volume)?;
            assert_eq!(cluster.layout(&volume)?, "n1 n2 n3");
            driver.delete(&volume)?;
            let restored = driver.create_with(wish("restored", Kind::Ext4).restoring(&snapshot))?;
            assert_eq!(fs::read_to_string(driver.bring_up(&restored)?.join("file"))?, release);
            driver.take_down(&restored)?;
            driver.delete(&restored)?;
            driver.delete_snapshot(&snapshot)?;
            assert_eq!(cluster.names("resources")?, [""; 0], "{release}");
        }
        Ok(())
    })
}

#[test]
fn a_snapshot_is_found_by_every_form_of_its_id() -> Result<()> {
    in_cluster(|cluster| {
        cluster.seed(Kind::Block, json!({"name": "pvc-1", "nodes": ["n1"], "snapshots": ["snapshot-1"]}))?;
        let driver = cluster.driver("n1")?;

        for id in [
            "snapshot-1",
            "InCluster:///pvc-1/snapshot-1",
            "incluster:///pvc-1/snapshot-1",
            "S3://far/pvc-1/snapshot-1",
        ] {
            let found = driver.call(ListSnapshotsRequest { snapshot_id: id.into(), ..Default::default() })?;

            let snapshot = found.entries.first().and_then(|entry| entry.snapshot.clone()).context(id)?;
            assert_eq!((snapshot.snapshot_id.as_str(), snapshot.source_volume_id.as_str()), (id, "pvc-1"));
        }
        Ok(())
    })
}

#[test]
fn a_mount_that_upstream_made_is_recognised_and_removed() -> Result<()> {
    in_cluster(|cluster| {
        let (volume, _) = cluster.seed(Kind::Ext4, json!({"name": "pvc-1", "nodes": ["n1"]}))?;
        let driver = cluster.driver("n1")?;
        let target = driver.target(&volume, "pod");
        fs::create_dir_all(&target)?;
        cmd!("mount", cluster.device(&volume, "n1")?, target)?;

        driver.bring_up(&volume)?;
        assert_eq!(driver.mounts()?.len(), 1);
        assert!(!driver.stats(&volume, &target)?.usage.is_empty());
        driver.take_down(&volume)?;

        assert_eq!(driver.mounts()?, []);
        Ok(())
    })
}

#[test]
fn upstreams_command_line_serves_under_its_name() -> Result<()> {
    in_cluster(|cluster| {
        let link = cluster.sandbox.path("linstor-csi");
        std::os::unix::fs::symlink(STOWAGE, &link)?;
        let url = &cluster.url;
        let flags = format!("--csi-endpoint=unix://run/csi.sock -node n3 --linstor-endpoint={url} --log-level=info");
        for program in [link.display().to_string(), r#""$0""#.into(), r#""$0" /linstor-csi"#.into()] {
            let command =
                format!("env -u LS_CONTROLLERS -u CSI_ENDPOINT {program} {flags} --label-by-storage-pool=false");

            let mut driver = cluster.process("n3", &command).start()?;

            assert_eq!(driver.call(GetPluginInfoRequest {})?.name, "linstor.csi.linbit.com");
            let place = driver.call(NodeGetInfoRequest {})?.accessible_topology;
            assert_eq!(place, Some(topology(&[(HOSTNAME, "n3"), ("zone", "b")])));
            driver.filled(wish("data", Kind::Ext4))?;
            driver.terminate()?;
        }
        Ok(())
    })
}

#[test]
fn a_volume_that_stowage_began_and_upstream_finished_keeps_its_data() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let volume = driver.filled(wish("data", Kind::Ext4))?;
        let leftover = json!({"override_props": {"Aux/stowage-unfinished": "empty"}});

        cluster.call(Method::PUT, "v1/resource-definitions/data", leftover.clone())?;
        driver.create_with(wish("data", Kind::Ext4))?;
        cluster.call(Method::PUT, "v1/resource-definitions/data", leftover)?;

        expect_payload(&driver.bring_up(&volume)?, "data")?;
        assert_eq!(driver.list()?, ["data"]);
        Ok(())
    })
}

#[test]
fn a_resource_made_by_hand_in_the_classs_own_group_is_not_adopted() -> Result<()> {
    in_cluster(|cluster| {
        let group = json!({"name": "plain", "select_filter": {"layer_stack": ["STORAGE"]}});
        cluster.call(Method::POST, "v1/resource-groups", group)?;
        let definition = json!({"resource_definition": {"name": "by-hand", "resource_group_name": "plain"}});
        cluster.call(Method::POST, "v1/resource-definitions", definition)?;
        let first_volume = json!({"volume_definition": {"size_kib": 1024}});
        cluster.call(Method::POST, "v1/resource-definitions/by-hand/volume-definitions", first_volume)?;
        let driver = cluster.driver("n1")?;
        let in_group = |name| class(name, Kind::Block, &[("resourceGroup", "plain")]);

        driver.create_with(in_group("by-hand")).assert_fails(Code::AlreadyExists, "CSI driver");

        let own = driver.call(in_group("own").request)?.volume.context("no volume")?;
        assert_eq!(own.accessible_topology.len(), 2, "without DRBD only the nodes with a replica can use it");
        assert_eq!(driver.list()?, ["own"]);
        Ok(())
    })
}

#[test]
fn upstreams_init_containers_wait_for_the_satellite() -> Result<()> {
    in_cluster(|cluster| {
        cluster.node("n1", "down")?;
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_stowage"));
        command.args(["/linstor-wait-until", "satellite-online", "n1"]).env("LS_CONTROLLERS", &cluster.url);
        let mut waiting = Process::spawn(&mut command)?;
        let has_asked = |request: &serde_json::Value| request.to_string().contains("/v1/nodes");
        wait_until("it has asked twice", || {
            let requests = cluster.call(Method::GET, "control/requests", json!({}))?;
            Ok(requests["log"].as_array().into_iter().flatten().filter(|request| has_asked(request)).count() >= 2)
        })?;
        assert_eq!(waiting.exit_status()?, None);

        cluster.node("n1", "up")?;
        assert!(waiting.wait()?.success());
        Ok(())
    })
}
