//! An API server, one node and a controller, with claims that are bound by hand.

use std::fs;
use std::path::PathBuf;

use serde_json::json;

use crate::harness::*;

pub const DRIVER: &str = "local.stowage.csi";

pub struct Cluster {
    pub api: ApiServer,
    /// Keeps the volumes, and answers the test's own CSI calls.
    pub node: Driver,
    pub controller: Driver,
}

impl Cluster {
    pub fn start(sandbox: &Sandbox) -> Result<Self> {
        let api = ApiServer::start(sandbox)?;
        let (secret, address) = (sandbox.path("peer-secret"), sandbox.free_address().to_string());
        fs::write(&secret, "the secret that these two peers share")?;
        let peer = |name| sandbox.node(name).env("STOWAGE_PEER_SECRET_FILE", &secret).flags(["--peers", &address]);
        let node = peer("node-a").flags(["--peer-listen", &address]).start()?;
        let controller = peer("controller").flags(["--mode=controller", "--kubernetes", "--namespace=default"]);
        let controller = controller.env("KUBECONFIG", charts_permissions(&api)?).start()?;
        Ok(Self { api, node, controller })
    }
}

/// A kubeconfig that may do only what the chart lets the controller do.
pub fn charts_permissions(api: &ApiServer) -> Result<PathBuf> {
    charts_permissions_with(api, "")
}

pub fn charts_permissions_with(api: &ApiServer, values: &str) -> Result<PathBuf> {
    let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/stowage");
    let only = "--show-only=templates/rbac.yaml";
    api.apply(cmd!("helm", "template", "stowage", chart, "--namespace=default", only, "--set", values)?)?;
    api.kubeconfig_of("default", "stowage-controller")
}

/// Makes a claim and a PersistentVolume, both called `name`, for a volume that exists.
pub fn bind(api: &ApiServer, name: &str, volume: &Volume) -> Result<()> {
    let size = json!({ "storage": format!("{}Mi", volume.created.capacity_bytes / MIB) });
    api.apply(json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": { "name": "by-hand" },
        "provisioner": DRIVER, "allowVolumeExpansion": true,
    }))?;
    api.apply(json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": { "name": name },
        "spec": {
            "accessModes": ["ReadWriteOnce"], "storageClassName": "by-hand", "volumeName": name,
            "resources": { "requests": size },
        },
    }))?;
    let claim = format!("pvc/{name}");
    api.apply(json!({
        "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": name },
        "spec": {
            "accessModes": ["ReadWriteOnce"], "storageClassName": "by-hand", "capacity": size,
            "claimRef": { "namespace": "default", "name": name, "uid": api.get(&claim)?["metadata"]["uid"] },
            "csi": { "driver": DRIVER, "volumeHandle": volume.id, "fsType": volume.kind.fs_type() },
        },
    }))?;
    api.patch_status(&claim, json!({ "phase": "Bound", "capacity": size }))
}
