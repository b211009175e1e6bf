//! From a claim to a volume and back.

use serde_json::{Value, json};

use super::cluster::DRIVER;
use super::fleet::*;
use crate::harness::*;

const FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";
const ROLE: &str = "clusterrole/stowage-controller";

fn only_on(node: &str) -> Value {
    json!([{ "matchLabelExpressions": [{ "key": NODE_KEY, "values": [node] }] }])
}

#[test]
fn a_volume_is_made_as_its_class_says_and_goes_as_its_policy_says() -> Result<()> {
    sandbox(|sandbox| {
        let fleet = Fleet::start(sandbox)?;
        let api = &fleet.api;
        let parameters = json!({
            "type": "image",
            "csi.storage.k8s.io/fstype": " Ext4",
            "csi.storage.k8s.io/node-stage-secret-name": "${pvc.name}-key",
            "csi.storage.k8s.io/node-stage-secret-namespace": "${pvc.namespace}",
        });
        let class =
            json!({ "parameters": parameters, "mountOptions": ["noatime"], "allowedTopologies": only_on("small") });
        fleet.add_class("images", class)?;
        fleet.add_claim("files", "images", json!({ "accessModes": ["ReadWriteOncePod"] }))?;
        fleet.add_claim("device", "images", json!({ "volumeMode": "Block" }))?;
        fleet.add_claim("saved", "images", sized("17M"))?;

        let (files, device, saved) = (fleet.bound("files")?, fleet.bound("device")?, fleet.bound("saved")?);
        assert_eq!(fleet.volume_counts()?, [3, 0]);
        assert_eq!(node_of(&files), "small");
        assert_eq!(files["metadata"]["annotations"]["pv.kubernetes.io/provisioned-by"], DRIVER);
        assert_eq!(files["metadata"]["finalizers"], json!([FINALIZER]));
        assert_eq!(files["spec"]["accessModes"], json!(["ReadWriteOncePod"]));
        assert_eq!(files["spec"]["mountOptions"], json!(["noatime"]));
        assert_eq!(files["spec"]["csi"]["fsType"], "ext4");
        assert_eq!(files["spec"]["csi"]["nodeStageSecretRef"], json!({ "name": "files-key", "namespace": "default" }));
        assert_eq!(device["spec"]["volumeMode"], "Block");
        assert_eq!(device["spec"]["csi"]["fsType"], Value::Null);
        assert_eq!(saved["spec"]["capacity"]["storage"], "16604Ki", "17M, in whole blocks");
        api.wait_for_event("files", "ProvisioningSucceeded")?;

        api.patch(&pv(&saved), json!({ "spec": { "persistentVolumeReclaimPolicy": "Retain" } }))?;
        api.wait_for(&pv(&saved), "has no finalizer", |volume| volume["metadata"]["finalizers"].is_null())?;
        api.delete("pvc/saved")?;
        api.wait_for(&pv(&saved), "is released", |volume| volume["status"]["phase"] == "Released")?;
        // Deleted before its claim, a PersistentVolume must not leave its volume behind.
        api.delete(&pv(&device))?;
        assert_eq!(fleet.volume_counts()?, [3, 0]);
        for (claim, volume) in [("pvc/device", &device), ("pvc/files", &files)] {
            api.delete(claim)?;
            api.wait_until_gone(&pv(volume))?;
        }
        assert_eq!(fleet.small.list()?, [text(&saved["spec"]["csi"]["volumeHandle"])]);
        fleet.wait_until_no_order_is_left()
    })
}

#[test]
fn a_claim_that_cannot_be_met_says_why_and_is_met_once_that_is_put_right() -> Result<()> {
    sandbox(|sandbox| {
        let fleet = Fleet::start(sandbox)?;
        let api = &fleet.api;
        api.kubectl(&["create", "role", "secrets", "--verb=get", "--resource=secrets"])?;
        api.kubectl(&[
            "create",
            "rolebinding",
            "secrets",
            "--role=secrets",
            "--serviceaccount=default:stowage-controller",
        ])?;
        let secret = json!({
            "csi.storage.k8s.io/provisioner-secret-name": "login",
            "csi.storage.k8s.io/provisioner-secret-namespace": "default",
        });
        let source = json!({ "dataSource": { "kind": "PersistentVolumeClaim", "name": "absent" } });
        let cases = [
            ("typo", json!({ "parameters": { "tpye": "image" } }), json!({}), "tpye"),
            ("reserved", json!({ "parameters": { "csi.storage.k8s.io/fs": "xfs" } }), json!({}), "unknown parameter"),
            ("locked", json!({ "parameters": secret }), json!({}), "\"login\" not found"),
            ("nowhere", json!({ "allowedTopologies": only_on("absent") }), json!({}), "allowedTopologies"),
            ("many", json!({}), json!({ "accessModes": ["ReadWriteMany"], "volumeMode": "Block" }), "one node only"),
            ("picky", json!({}), json!({ "selector": { "matchLabels": { "a": "b" } } }), "remove the selector"),
            ("orphan", json!({}), source, "absent, does not exist"),
        ];
        for (name, class, claim, words) in cases {
            fleet.add_class(name, class)?;
            fleet.add_claim(name, name, claim)?;
            fleet.expect_failure(name, words)?;
        }
        assert_eq!(fleet.volume_counts()?, [0, 0]);
        let mut failures = api.list("events")?;
        failures.retain(|event| event["involvedObject"]["name"] == "typo" && event["reason"] == "ProvisioningFailed");
        assert_eq!(failures.len(), 1, "{failures:#?}");
        let event = format!("event/{}", text(&failures[0]["metadata"]["name"]));
        api.wait_for(&event, "counts its repeats", |event| event["count"].as_i64() > Some(1))?;

        api.kubectl(&["create", "secret", "generic", "login", "--from-literal=password=not-for-logs"])?;
        api.delete("storageclass/typo")?;
        fleet.add_class("typo", json!({}))?;
        fleet.bound("typo")?;
        let locked = fleet.bound("locked")?;
        assert_eq!(locked["metadata"]["annotations"]["volume.kubernetes.io/provisioner-deletion-secret-name"], "login");
        assert!(!fleet.controller.log()?.contains("not-for-logs"));

        // The kubelet mounts by a PersistentVolume's first access mode, and only a shared pool takes several.
        let (name, pool) = ("shared.stowage.csi", sandbox.disk("nas", "tmpfs", 64 * MIB)?);
        let flags = ["--backend=shared", "--mode=controller", "--kubernetes", "--namespace=default"];
        let shared = sandbox.node("nas-controller").pool(pool.path()).flags(flags);
        let _shared = shared.env("KUBECONFIG", api.kubeconfig()).start()?;
        fleet.add_class("shared", json!({ "provisioner": name }))?;
        for (claim, widest) in [("all", "ReadWriteMany"), ("one", "ReadWriteOnce")] {
            fleet.add_claim(claim, "shared", json!({ "accessModes": ["ReadOnlyMany", widest] }))?;
            assert_eq!(fleet.bound(claim)?["spec"]["accessModes"], json!([widest, "ReadOnlyMany"]));
        }

        api.delete("secret/login")?;
        api.delete("pvc/locked")?;
        api.wait_until_gone(&pv(&locked))
    })
}

#[test]
fn a_controller_killed_before_the_persistent_volume_exists_leaks_nothing() -> Result<()> {
    sandbox(|sandbox| {
        let mut fleet = Fleet::start(sandbox)?;
        let permission = fleet.forbid(ROLE, "persistentvolumes", "create")?;
        fleet.add_class("doomed", json!({}))?;
        for claim in ["kept", "dropped", "replaced"] {
            fleet.add_claim(claim, "doomed", json!({}))?;
            fleet.expect_failure(claim, "cannot create resource \"persistentvolumes\"")?;
        }
        fleet.controller.kill()?;
        assert_eq!(fleet.volume_counts()?.iter().sum::<usize>(), 3);

        for object in ["pvc/dropped", "pvc/replaced", "storageclass/doomed"] {
            fleet.api.delete(object)?;
        }
        fleet.add_class("fresh", json!({}))?;
        fleet.add_claim("replaced", "fresh", json!({}))?;
        fleet.api.patch(ROLE, permission)?;
        fleet.controller.restart()?;

        let mut wanted =
            [fleet.bound("kept")?, fleet.bound("replaced")?].map(|one| text(&one["spec"]["csi"]["volumeHandle"]));
        wanted.sort();
        fleet.wait_until_no_order_is_left()?;
        wait_until("the unwanted volumes are gone", || Ok(fleet.api.list("pv")?.len() == 2))?;
        assert_eq!(fleet.controller.list()?, wanted);
        Ok(())
    })
}

#[test]
fn a_claim_goes_back_to_the_scheduler_from_a_node_that_is_full_or_gone() -> Result<()> {
    sandbox(|sandbox| {
        let mut fleet = Fleet::start(sandbox)?;
        fleet.add_waiting_class("solid", json!({}))?;
        fleet.add_claim("big", "solid", sized("128Mi"))?;
        fleet.select("big", "small")?;
        fleet.wait_until_sent_back("big")?;
        fleet.expect_failure("big", "ResourceExhausted")?;
        assert_eq!(fleet.volume_counts()?, [0, 0]);
        fleet.select("big", "large")?;
        assert_eq!(node_of(&fleet.bound("big")?), "large");

        for claim in ["lost", "late"] {
            fleet.add_claim(claim, "solid", json!({}))?;
        }
        fleet.select("lost", "small")?;
        let lost = fleet.bound("lost")?;
        fleet.small.kill()?;
        // A node that is only down may have made the volume already, so the claim stays with it.
        fleet.select("late", "small")?;
        fleet.expect_failure("late", "Unavailable")?;
        assert_eq!(fleet.api.get("pvc/late")?["metadata"]["annotations"][SELECTED_NODE], "small");

        fleet.api.delete("node/small")?;
        fleet.api.delete("pvc/lost")?;
        fleet.wait_until_sent_back("late")?;
        fleet.select("late", "large")?;
        assert_eq!(node_of(&fleet.bound("late")?), "large");
        let advice = fleet.api.wait_for_event(&text(&lost["metadata"]["name"]), "VolumeFailedDelete")?;
        assert!(advice.contains("--forget-nodes"), "{advice}");

        fleet.controller.terminate()?;
        fleet.controller = fleet.controller.settings().flags(["--forget-nodes=small"]).start()?;
        fleet.api.wait_until_gone(&pv(&lost))?;
        fleet.wait_until_no_order_is_left()
    })
}
