//! Default classes, with a controller that has the chart's rights.

use super::*;
use crate::kubernetes::snapshots::install_snapshot_support;

const MARK: &str = "storageclass.kubernetes.io/is-default-class";
const SNAPSHOT_MARK: &str = "snapshot.storage.kubernetes.io/is-default-class";

fn expect_defaults(api: &ApiServer, expected: &[&str]) -> Result<()> {
    let mut found = Vec::new();
    let waited = wait_until("the defaults are as expected", || {
        let classes = api.list("storageclasses,volumesnapshotclasses")?;
        let is_default =
            |it: &&Value| [MARK, SNAPSHOT_MARK].iter().any(|mark| it["metadata"]["annotations"][mark] == "true");
        found = classes.iter().filter(is_default).map(|class| class["metadata"]["name"].clone()).collect();
        Ok(found == expected)
    });
    waited.with_context(|| format!("expected {expected:?}, and last saw {found:?}"))
}

fn add_class(api: &ApiServer, name: &str, annotations: Value) -> Result<()> {
    let metadata = json!({ "name": name, "annotations": annotations });
    api.apply(json!({ "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": metadata, "provisioner": "a.test" }))
}

fn add_snapshot_default(api: &ApiServer, name: &str, driver: &str) -> Result<()> {
    api.apply(json!({
        "apiVersion": "snapshot.storage.k8s.io/v1", "kind": "VolumeSnapshotClass", "driver": driver,
        "deletionPolicy": "Delete", "metadata": { "name": name, "annotations": { SNAPSHOT_MARK: "true" } },
    }))
}

#[test]
fn a_class_is_the_default_only_while_there_is_no_other() -> Result<()> {
    sandbox(|sandbox| {
        let mut api = ApiServer::start(sandbox)?;
        install_snapshot_support(&mut api)?;
        let (api, release) = (&api, Release { api: &api, sandbox });
        let set = |values: &str| {
            let snapshots = "local.snapshotClasses.stowage-local=null,local.snapshotClasses.snap.deletionPolicy=Delete";
            release.set(&format!("{snapshots},{values}"))
        };
        add_class(api, "local-path", json!({ MARK: "true" }))?;
        add_snapshot_default(api, "foreign", "a.test")?;
        set(SHARED)?;
        for kind in ["pv", "pvc", "pods", "volumesnapshotcontents"] {
            assert!(release.may("stowage-controller", &format!("list {kind} --all-namespaces"))?, "{kind}");
        }
        let flags = ["--mode=controller", "--kubernetes", "--namespace", NAMESPACE];
        let kubeconfig = api.kubeconfig_of(NAMESPACE, "stowage-controller")?;
        let controller = sandbox.driver().flags(flags).env("KUBECONFIG", kubeconfig).start()?;

        // Each driver has its own default for snapshots.
        expect_defaults(api, &["local-path", "foreign", "snap"])?;
        add_snapshot_default(api, "mine", "local.stowage.csi")?;
        expect_defaults(api, &["local-path", "foreign", "mine"])?;
        api.kubectl(&["delete", "volumesnapshotclass", "foreign", "mine"])?;

        // Another release's class is ahead, so the place is left to it.
        add_class(api, "ahead", json!({ "stowage.csi/default-rank": "1" }))?;
        api.delete("storageclass/local-path")?;
        expect_defaults(api, &["snap"])?;
        assert!(!controller.log()?.contains(MARK), "the controller has marked a storage class");
        api.delete("storageclass/ahead")?;
        expect_defaults(api, &["stowage-local", "snap"])?;

        // Neither an upgrade nor a backend that is ahead moves the default. Another default does, though it is newer.
        set("hcloud.enabled=true")?;
        expect_defaults(api, &["stowage-local", "snap"])?;
        set("")?;
        add_class(api, "later", json!({ "storageclass.beta.kubernetes.io/is-default-class": "true" }))?;
        expect_defaults(api, &["snap"])?;
        api.delete("storageclass/later")?;
        expect_defaults(api, &["stowage-local", "snap"])?;

        // The values overrule it.
        set("local.storageClasses.stowage-local.default=true")?;
        add_class(api, "later", json!({ MARK: "true" }))?;
        add_snapshot_default(api, "mine", "local.stowage.csi")?;
        expect_defaults(api, &["later", "stowage-local", "mine"])?;
        api.delete("storageclass/later")?;
        set("local.storageClasses.stowage-local.default=false")?;
        expect_defaults(api, &["mine"])?;

        // So does a person.
        set("")?;
        expect_defaults(api, &["stowage-local", "mine"])?;
        api.kubectl(&["annotate", "--overwrite", "storageclass/stowage-local", &format!("{MARK}=false")])?;
        let is_left = |class: &Value| class["metadata"]["annotations"].get("stowage.csi/made-default").is_none();
        api.wait_for("storageclass/stowage-local", "is left to the person", is_left)?;
        expect_defaults(api, &["mine"])
    })
}
