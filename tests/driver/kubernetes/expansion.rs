//! Growing a claim. The tests play the kubelet's part.

use serde_json::{Value, json};

use super::cluster::{Cluster, bind};
use crate::harness::*;

fn ask_for(api: &ApiServer, claim: &str, size: &str) -> Result<()> {
    api.patch(claim, json!({ "spec": { "resources": { "requests": { "storage": size } } } }))
}

fn stage(claim: &Value) -> &Value {
    &claim["status"]["allocatedResourceStatuses"]["storage"]
}

fn conditions(claim: &Value) -> Vec<&str> {
    claim["status"]["conditions"].as_array().into_iter().flatten().filter_map(|one| one["type"].as_str()).collect()
}

fn stored_size(node: &Driver, volume: &Volume) -> Result<i64> {
    Ok(node.get(volume)?.volume.context("no volume")?.capacity_bytes)
}

#[test]
fn claims_grow_and_recover_from_a_size_that_cannot_be_had() -> Result<()> {
    sandbox(|sandbox| {
        let Cluster { api, node, mut controller } = Cluster::start(sandbox)?;
        let folder = node.create("folder", Kind::Directory)?;
        let image = node.create("image", Kind::Ext4)?;
        bind(&api, "folder", &folder)?;
        bind(&api, "image", &image)?;

        // A directory needs nothing of its node.
        ask_for(&api, "pvc/folder", "64Mi")?;
        let claim =
            api.wait_for("pvc/folder", "has grown", |claim| claim["status"]["capacity"]["storage"] == "64Mi")?;
        assert_eq!((stage(&claim), conditions(&claim)), (&Value::Null, Vec::<&str>::new()));
        assert_eq!(claim["metadata"]["annotations"]["volume.kubernetes.io/node-expansion-not-required"], "true");
        assert_eq!(api.get("pv/folder")?["spec"]["capacity"]["storage"], "64Mi");
        assert_eq!(stored_size(&node, &folder)?, 64 * MIB);
        api.wait_for_event("folder", "VolumeResizeSuccessful")?;

        // A slip of the unit is reported, and can be taken back.
        ask_for(&api, "pvc/image", "96Pi")?;
        api.wait_for("pvc/image", "shows the error", |claim| conditions(claim).contains(&"ControllerResizeError"))?;
        let message = api.wait_for_event("image", "VolumeResizeFailed")?;
        assert!(message.contains("free"), "{message}");
        assert_eq!(stored_size(&node, &image)?, 32 * MIB);
        ask_for(&api, "pvc/image", "96Mi")?;

        // An image's filesystem is left for the kubelet to grow.
        let claim = api.wait_for("pvc/image", "waits for its node", |claim| stage(claim) == "NodeResizePending")?;
        assert_eq!(conditions(&claim), ["Resizing", "FileSystemResizePending"]);
        assert_eq!(claim["status"]["capacity"]["storage"], "32Mi");
        assert_eq!(claim["status"]["allocatedResources"]["storage"], "96Mi");
        assert_eq!(api.get("pv/image")?["spec"]["capacity"]["storage"], "96Mi");
        assert_eq!(stored_size(&node, &image)?, 96 * MIB);
        api.wait_for_event("image", "FileSystemResizeRequired")?;

        // A request made while no controller runs is served by the next one.
        controller.terminate()?;
        let grown = json!({ "capacity": { "storage": "96Mi" }, "conditions": null, "allocatedResourceStatuses": null });
        api.patch_status("pvc/image", grown)?;
        ask_for(&api, "pvc/image", "128Mi")?;
        controller.restart()?;
        api.wait_for("pvc/image", "waits for its node again", |claim| stage(claim) == "NodeResizePending")?;
        assert_eq!(stored_size(&node, &image)?, 128 * MIB);

        node.delete(&folder)?;
        ask_for(&api, "pvc/folder", "1Gi")?;
        api.wait_for("pvc/folder", "cannot grow", |claim| stage(claim) == "ControllerResizeInfeasible")?;
        assert_eq!(api.get("pv/folder")?["spec"]["capacity"]["storage"], "64Mi");
        Ok(())
    })
}
