//! Volumes and mounts as releases of the upstream driver left them.

use std::fs;
use std::path::Path;

use serde_json::json;

use super::cloud::*;
use crate::harness::proto::{NodeGetInfoRequest, NodePublishVolumeRequest, TopologyRequirement};
use crate::harness::*;

const REGION: &str = "topology.kubernetes.io/region";

/// An attached volume with a file on it, and the request that its orchestrator would send.
fn left_by(cloud: &Cloud, driver: &Driver, release: &str) -> Result<(Volume, NodePublishVolumeRequest)> {
    let files = json!({"old": release});
    let wish = json!({"name": release, "release": release, "server": FIRST, "filesystem": "ext4", "files": files});
    let (volume, stored) = cloud.seed(Kind::Ext4, wish)?;
    let mut request = driver.mount_request(&volume, "pod");
    request.publish_context = serde_json::from_value(stored["publish_context"].clone())?;
    request.volume_context.insert("fsFormatOptions".into(), String::new());
    request.volume_context.insert("storage.kubernetes.io/csiProvisionerIdentity".into(), "1-csi.hetzner.cloud".into());
    Ok((volume, request))
}

fn mount_disk(cloud: &Cloud, volume: &Volume, path: &Path) -> Result<()> {
    fs::create_dir_all(path)?;
    cmd!("mount", cloud.record(volume)?["device"].as_str().context("not attached")?, path).map(drop)
}

#[test]
fn a_volume_of_any_release_mounts_with_its_data_and_can_be_removed() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        for release in ["1.6.0", "2.0.0", "2.13.0", "2.22.1"] {
            let (volume, request) = left_by(cloud, &driver, release)?;
            assert_eq!(request.publish_context.is_empty(), release == "1.6.0");

            let target = driver.mount_with(request)?;

            assert_eq!(fs::read_to_string(target.join("old"))?, release);
            assert_eq!(driver.provision(release)?.id, volume.id);
            driver.take_down(&volume)?;
            driver.delete(&volume)?;
        }
        driver.expect_nothing_attached(cloud.sandbox)
    })
}

#[test]
fn a_mount_that_release_2_made_is_taken_over() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let (volume, request) = left_by(cloud, &driver, "2.22.1")?;
        mount_disk(cloud, &volume, Path::new(&request.target_path))?;

        let target = driver.mount_with(request)?;

        assert_eq!(mounts_at(&target)?.len(), 1);
        assert!(driver.stats(&volume, &target)?.usage[0].total > 9 * GIB);
        driver.take_down(&volume)?;
        driver.expect_nothing_attached(cloud.sandbox)
    })
}

#[test]
fn a_mount_that_release_1_staged_goes_with_its_last_pod() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let (volume, request) = left_by(cloud, &driver, "1.6.0")?;
        let (staging, old_pod) = (driver.kubelet().join("plugins/pv/globalmount"), driver.target(&volume, "old"));
        mount_disk(cloud, &volume, &staging)?;
        fs::create_dir_all(&old_pod)?;
        cmd!("mount", "--bind", staging, old_pod)?;

        let new_pod = driver.mount_with(request)?;
        driver.unpublish(&volume, &old_pod)?;
        write_payload(&new_pod, "new")?;
        expect_payload(&staging, "new")?;
        driver.take_down(&volume)?;

        driver.expect_nothing_attached(cloud.sandbox)?;
        check_filesystem(&cloud.image(&volume), Kind::Ext4)
    })
}

#[test]
fn a_mount_that_release_1_staged_for_nomad_goes_with_its_last_allocation() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let (volume, request) = left_by(cloud, &driver, "1.6.0")?;
        mount_disk(cloud, &volume, &driver.kubelet().join("staging/data/rw-file-system-single-node-writer"))?;
        driver.mount_with(request)?;

        driver.take_down(&volume)?;

        driver.expect_nothing_attached(cloud.sandbox)
    })
}

#[test]
fn an_unstage_for_a_mount_that_release_1_staged_clears_it() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let (volume, _) = left_by(cloud, &driver, "1.6.0")?;
        mount_disk(cloud, &volume, &driver.staging(&volume))?;

        driver.unstage(&volume)?;

        assert_eq!(driver.mounts()?, []);
        Ok(())
    })
}

#[test]
fn format_options_that_stowage_would_refuse_do_not_strand_a_formatted_volume() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let with_path = |mut request: NodePublishVolumeRequest| {
            request.volume_context.insert("fsFormatOptions".into(), "-M /data".into());
            driver.mount_with(request)
        };
        let (blank, _) = cloud.seed(Kind::Ext4, json!({"name": "blank", "server": FIRST}))?;

        assert!(with_path(left_by(cloud, &driver, "2.22.1")?.1)?.join("old").exists());
        with_path(driver.mount_request(&blank, "pod")).assert_fails(Code::InvalidArgument, "fsFormatOptions");
        Ok(())
    })
}

#[test]
fn nodes_can_meet_the_region_affinity_of_release_2_0_0_and_new_volumes_never_get_it() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.settings(FAR)?.env("STOWAGE_HCLOUD_REGION_TOPOLOGY", "true").start()?;
        let (_, stored) = cloud.seed(Kind::Ext4, json!({"name": "old", "release": "2.0.0", "location": "hel1"}))?;

        let node = driver.call(NodeGetInfoRequest {})?.accessible_topology.context("no topology")?;

        assert_eq!(node, topology(&[(LOCATION, "hel1"), (REGION, "hel1")]));
        assert_eq!(stored["topology"], json!({REGION: node.segments[REGION]}));
        let mut wish = wish("new", Kind::Ext4);
        let requisite = vec![topology(&[(REGION, "nbg1")])];
        wish.request.accessibility_requirements = Some(TopologyRequirement { requisite, preferred: Vec::new() });
        assert_eq!(driver.create_with(wish)?.created.accessible_topology, [topology(&[(LOCATION, "nbg1")])]);
        Ok(())
    })
}
