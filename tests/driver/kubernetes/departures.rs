//! The shared volumes of a node that Kubernetes has given up.

use serde_json::json;

use super::cluster::charts_permissions;
use crate::harness::*;
use crate::shared::site::{Site, cut_power, test_on};

const TAINT: &str = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute";

/// The cluster has the node `worker`, on which the driver's id is `node-a`. It has never heard of the other two.
fn cluster(site: &Site) -> Result<(ApiServer, Driver)> {
    let api = ApiServer::start(site.sandbox)?;
    join(&api, "worker")?;
    let controller = site.node("controller").pool(site.pool("node-b")).env("KUBECONFIG", charts_permissions(&api)?);
    let controller = controller.flags(["--mode=controller", "--kubernetes", "--namespace=default"]).start()?;
    wait_until("the node is on record", || Ok(!records(&api)?.is_empty()))?;
    Ok((api, controller))
}

/// Adds a node on which the driver's id is `node-a`.
fn join(api: &ApiServer, name: &str) -> Result<()> {
    api.apply(json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name } }))?;
    api.apply(json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": { "name": name },
        "spec": { "drivers": [{ "name": "shared.stowage.csi", "nodeID": "node-a" }] },
    }))?;
    Ok(())
}

fn records(api: &ApiServer) -> Result<String> {
    api.kubectl(&["get", "configmaps", "--output=name"])
}

test_on!(the_taint_frees_a_node_once_it_has_stopped: Bindfs);
fn the_taint_frees_a_node_once_it_has_stopped(site: &mut Site) -> Result<()> {
    let [mut a, b, _c] = site.start()?;
    let (api, controller) = cluster(site)?;
    let (volume, _) = a.mounted("data", Kind::Directory)?;

    api.kubectl(&["taint", "node", "worker", TAINT])?;

    wait_until("the controller has tried", || Ok(controller.log()?.contains("still answers")))?;
    b.stage(&volume).assert_fails(Code::FailedPrecondition, "on node node-a");
    cut_power(&mut a)?;
    wait_until("the volume is free", || Ok(b.stage(&volume).is_ok()))?;
    expect_payload(&b.mount(&volume)?, "data")?;

    api.kubectl(&["taint", "node", "worker", &format!("{TAINT}-")])?;
    a.restart()?;
    a.use_once("afterwards", Kind::Directory)
}

test_on!(a_deletion_that_no_controller_saw_frees_that_node_s_directories_and_nothing_else: Bind);
fn a_deletion_that_no_controller_saw_frees_that_node_s_directories_and_nothing_else(site: &mut Site) -> Result<()> {
    let [mut a, b, mut c] = site.start()?;
    let (api, mut controller) = cluster(site)?;
    let ((volume, _), (strangers, _)) = (a.mounted("data", Kind::Directory)?, c.mounted("other", Kind::Directory)?);
    let (image, _) = a.mounted("image", Kind::Ext4)?;
    controller.terminate()?;
    cut_power(&mut a)?;
    cut_power(&mut c)?;
    api.kubectl(&["delete", "node/worker", "csinode/worker"])?;

    controller.restart()?;

    wait_until("the record is gone", || Ok(records(&api)?.is_empty()))?;
    expect_payload(&b.mount(&volume)?, "data")?;
    b.stage(&image).assert_fails(Code::FailedPrecondition, "stowage node release node-a");
    b.stage(&strangers).assert_fails(Code::FailedPrecondition, "on node node-c");
    Ok(())
}

test_on!(an_id_that_lives_on_under_another_name_is_not_released_later: Bindfs);
fn an_id_that_lives_on_under_another_name_is_not_released_later(site: &mut Site) -> Result<()> {
    let [_a, _b, _c] = site.start()?;
    let (api, _controller) = cluster(site)?;
    let first = records(&api)?;
    join(&api, "renamed")?;
    wait_until("both names are on record", || Ok(records(&api)?.lines().count() == 2))?;

    api.kubectl(&["delete", "node/worker", "csinode/worker"])?;

    // While the record stays the release is retried, and would succeed during any restart of the driver.
    wait_until("the old name is dropped", || Ok(!records(&api)?.contains(first.trim())))
}
