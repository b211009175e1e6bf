//! Snapshot classes that send their snapshots to S3, or to another LINSTOR cluster.

use serde_json::{Value, json};

use super::cluster::*;
use crate::harness::proto::*;
use crate::harness::{Volume, *};

const BUCKET: [(&str, &str); 6] = [
    ("type", "S3"),
    ("remote-name", "far"),
    ("s3-endpoint", "s3.example.com"),
    ("s3-bucket", "snapshots"),
    ("s3-signing-region", "north"),
    ("s3-use-path-style", "true"),
];
const UPLOAD: &str = "POST .*/backups";

fn request(name: &str, source: &Volume, class: &[&[(&str, &str)]]) -> CreateSnapshotRequest {
    let prefixed = |(key, value): (&str, &str)| (format!("snap.{PREFIX}{key}"), value.to_owned());
    CreateSnapshotRequest {
        parameters: class.concat().into_iter().map(prefixed).collect(),
        secrets: topology(&[("access-key", "who"), ("secret-key", "hush")]).segments,
        ..snapshot_request(name, source)
    }
}

fn take(driver: &Driver, request: CreateSnapshotRequest) -> Reply<Snapshot> {
    Ok(driver.call(request)?.snapshot.unwrap_or_default())
}

/// Each backup's snapshot, and the one that it builds on.
fn backups(cluster: &Cluster) -> Result<Value> {
    Ok(cluster.state()?["remotes"]["far"]["backups"].take())
}

fn listed(driver: &Driver) -> Result<Vec<String>> {
    Ok(driver.list_snapshots()?.into_iter().map(|one| one.snapshot_id).collect())
}

#[test]
fn a_snapshot_in_s3_is_ready_once_it_has_arrived_and_outlives_all_that_the_cluster_had() -> Result<()> {
    in_cluster(|cluster| {
        let mut driver = cluster.driver("n1")?;
        // They report a transfer in different ways.
        for release in ["1.32.3", "1.34.0"] {
            cluster.control("settings", json!({"release": release, "shipping_seconds": 0}))?;
            let source = driver.filled(wish("source", Kind::Ext4))?;
            let order = request("nightly", &source, &[&BUCKET, &[("delete-local", "true")]]);
            cluster.inject(UPLOAD, json!({"spoil": true}))?;
            take(&driver, order.clone()).assert_fails(Code::Internal, "sending the snapshot nightly to far");
            assert_eq!(cluster.snapshots()?.len(), 0);

            cluster.control("settings", json!({"shipping_seconds": 600}))?;
            let first = driver.spawn(order.clone());
            wait_until("the upload is begun", || Ok(cluster.snapshots()?.len() == 1))?;
            driver.expect_content(&source, "source").context("the volume is locked during the upload")?;
            assert!(!first.is_finished());
            driver.restart()?;
            cluster.control("settings", json!({"shipping_seconds": 0.3}))?;
            let snapshot = take(&driver, order.clone())?;

            assert_eq!(snapshot.snapshot_id, "S3://far/source/nightly");
            assert_eq!(take(&driver, order)?.snapshot_id, snapshot.snapshot_id);
            assert_eq!(backups(cluster)?, json!({"nightly": null}));
            driver.delete(&source)?;
            cluster.expect_empty()?;
            assert_eq!(listed(&driver)?, [snapshot.snapshot_id.as_str()]);

            cluster.inject("POST .*/restore", json!({"spoil": true}))?;
            driver.create_with(wish("copy", Kind::Ext4).restoring(&snapshot)).assert_fails(Code::Internal, "fetching");
            cluster.expect_empty()?;
            // The others are ids of an old release, and of a cluster that has another name for the bucket.
            for id in [&snapshot.snapshot_id, "nightly", "S3://other/source/nightly"] {
                let named = Snapshot { snapshot_id: id.into(), ..Default::default() };
                let copy = driver.create_with(wish("copy", Kind::Ext4).restoring(&named))?;
                assert_eq!(cluster.names("resources")?, ["copy"]);
                assert_eq!(cluster.layout(&copy)?, "n1 n2 n3");
                driver.expect_content(&copy, "source")?;
                driver.delete(&copy)?;
            }
            driver.delete_snapshot(&snapshot)?;
            driver.delete_snapshot(&snapshot)?;
            assert_eq!(backups(cluster)?, json!({}));
        }
        let expected = json!({
            "remote_name": "far", "endpoint": "s3.example.com", "bucket": "snapshots", "region": "north",
            "use_path_style": true, "access_key": "who", "secret_key": "hush",
        });
        assert_eq!(cluster.state()?["remotes"]["far"]["settings"], expected);
        cluster.expect_empty()
    })
}

#[test]
fn a_chain_of_increments_ends_at_its_limits_and_is_deleted_from_its_end() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let source = driver.create_with(class("source", Kind::Block, &[]))?;
        let limits = [("max-increments", "1"); 3];
        let limits = limits.into_iter().chain([("full-snapshot-after", "1h30m"), ("full-snapshot-after", "1ns")]);
        let mut taken = Vec::new();
        for (number, limit) in limits.enumerate() {
            let order = request(&format!("s{number}"), &source, &[&BUCKET, &[("allow-incremental", "true"), limit]]);
            taken.push(take(&driver, order)?);
        }

        assert_eq!(backups(cluster)?, json!({"s0": null, "s1": "s0", "s2": null, "s3": "s2", "s4": null}));
        assert_eq!(listed(&driver)?, [0, 1, 2, 3, 4].map(|number| format!("S3://far/source/s{number}")));
        driver.delete_snapshot(&taken[0]).assert_fails(Code::FailedPrecondition, "delete s1 first");
        let elsewhere = Snapshot { snapshot_id: taken[0].snapshot_id.replace("//far/", "//gone/"), ..taken[0].clone() };
        driver.delete_snapshot(&elsewhere).assert_fails(Code::FailedPrecondition, "no remote gone");
        assert_eq!(cluster.snapshots()?.len(), 5);
        driver.delete(&source)?;
        taken[4].snapshot_id = "s4".into();
        for snapshot in taken.iter().rev() {
            driver.delete_snapshot(snapshot)?;
        }
        assert_eq!(backups(cluster)?, json!({}));
        cluster.expect_empty()
    })
}

#[test]
fn an_id_that_names_no_bucket_deletes_from_none_of_several() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let source = driver.create_with(class("source", Kind::Block, &[]))?;
        let nightly = take(&driver, request("nightly", &source, &[&BUCKET, &[("delete-local", "true")]]))?;
        take(&driver, request("weekly", &source, &[&BUCKET, &[("remote-name", "near"), ("s3-bucket", "others")]]))?;

        let bare = Snapshot { snapshot_id: "nightly".into(), ..nightly.clone() };
        driver.delete_snapshot(&bare).assert_fails(Code::FailedPrecondition, "S3://far/source/nightly");

        assert_eq!(backups(cluster)?, json!({"nightly": null}));
        driver.delete_snapshot(&nightly)?;
        assert_eq!(backups(cluster)?, json!({}));
        Ok(())
    })
}

#[test]
fn a_snapshot_goes_to_another_cluster_once_and_a_class_that_cannot_work_is_refused() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let source = driver.create_with(class("source", Kind::Block, &[]))?;
        let twin = [("type", "Linstor"), ("remote-name", "twin"), ("linstor-target-url", "http://twin.example.com")];
        let refused: [(&[_], _); 6] = [
            (&BUCKET[..1], "remote-name"),
            (&BUCKET[..3], "s3-bucket"),
            (&twin[..2], "linstor-target-url"),
            (&[("delete-local", "true")], "delete-local"),
            (&[("type", "S3"), ("remote-name", "..")], "remote-name"),
            (&[("typo", "S3")], "typo"),
        ];
        for (class, named) in refused {
            take(&driver, request("nightly", &source, &[class])).assert_fails(Code::InvalidArgument, named);
        }
        let order = request("nightly", &source, &[&twin, &[("linstor-target-storage-pool", "cold")]]);

        let snapshot = take(&driver, order.clone())?;

        assert!(snapshot.snapshot_id.starts_with("Linstor://twin/source/back_"), "{snapshot:?}");
        assert_eq!(take(&driver, order)?, snapshot);
        assert_eq!(listed(&driver)?, [snapshot.snapshot_id.as_str()]);
        let mut sent = cluster.changes()?;
        sent.retain(|change| change["path"] == "/v1/remotes/twin/backups/ship");
        let expected = json!({
            "src_rsc_name": "source", "dst_rsc_name": "backup-source", "dst_stor_pool": "cold", "download_only": true,
        });
        assert_eq!(sent.iter().map(|change| &change["body"]).collect::<Vec<_>>(), [&expected]);
        driver.delete_snapshot(&snapshot)?;
        assert_eq!((cluster.snapshots()?.len(), &cluster.state()?["stores"]["csi-backup-mapping"]), (0, &json!({})));
        Ok(())
    })
}
