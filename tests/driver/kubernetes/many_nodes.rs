//! A ReadWriteMany claim on LINSTOR, up to where the kernel's NFS client is needed. The guest suite has the rest.

use std::fs;

use serde_json::json;

use super::failover::stage::Stage;
use crate::harness::*;
use crate::linstor::cluster::Cluster;

const DRIVER: &str = "linstor.stowage.csi";
const HOSTNAME: &str = "linbit.com/hostname";
const NODES: [&str; 3] = ["n1", "n2", "n3"];

const CLAIM: &str = "
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: replicated}
provisioner: linstor.stowage.csi
parameters: {autoPlace: '3', storagePool: pool_k8s}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec:
  storageClassName: replicated
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Gi}}
";

/// Has the kernel answer each request for a filesystem with this error.
fn failing_with(errno: &str, driver: DriverBuilder) -> DriverBuilder {
    let inject = format!("--inject=fsopen:error={errno}");
    driver.wrapper(["strace", "--follow-forks", "--seccomp-bpf", "--output=/dev/null", "--trace=fsopen", &inject])
}

#[test]
fn the_claim_binds_and_only_a_node_with_one_of_its_pods_is_led_to_a_server() -> Result<()> {
    sandbox(|sandbox| {
        let linstor = Cluster::of_nodes(sandbox, NODES.map(|node| format!("name={node}")), &[])?;
        let stage = Stage::start(sandbox, DRIVER, &NODES.map(|node| (node, node)), 40)?;
        for node in NODES {
            let spec = json!({ "drivers": [{ "name": DRIVER, "nodeID": node, "topologyKeys": [HOSTNAME] }] });
            let metadata = json!({ "name": node });
            stage.api.patch(&format!("node/{node}"), json!({ "metadata": { "labels": { HOSTNAME: node } } }))?;
            stage.api.delete(&format!("csinode/{node}"))?;
            stage.api.apply(
                json!({ "apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": metadata, "spec": spec }),
            )?;
        }
        let (secret, addresses) = (sandbox.path("secret"), NODES.map(|_| sandbox.free_address().to_string()));
        fs::write(&secret, "the secret of these three nodes")?;
        let peer = |name| {
            let driver = sandbox.node(name).flags(["--backend=linstor"]).env("LS_CONTROLLERS", &linstor.url);
            driver.env("STOWAGE_PEER_SECRET_FILE", &secret)
        };
        let node = |index: usize, errno| {
            ready(failing_with(errno, peer(NODES[index]).flags(["--mode=node", "--peer-listen", &addresses[index]])))
        };
        let [used, unused, without_nfs] = [node(0, "EIO")?, node(1, "EIO")?, node(2, "ENODEV")?];
        let controller = ready(stage.controller(peer("controller").flags(["--peers", &addresses.join(",")]))?)?;

        stage.api.apply(CLAIM)?;
        let claim = stage.api.wait_for("pvc/data", "is bound", |claim| claim["status"]["phase"] == "Bound")?;
        let name = claim["spec"]["volumeName"].as_str().context("no volume")?;
        let volume = Volume::with_id(name, Kind::Ext4).mode(Mode::MultiNodeMultiWriter);
        assert_eq!(linstor.layout(&volume)?, "n1 n2 n3");
        for node in ["n1", "n3"] {
            let volumes = json!([{ "name": "data", "persistentVolumeClaim": { "claimName": "data" } }]);
            let app =
                json!({ "name": "app", "image": "app", "volumeMounts": [{ "name": "data", "mountPath": "/data" }] });
            let spec = json!({ "nodeName": node, "containers": [app], "volumes": volumes });
            stage
                .api
                .apply(json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": node }, "spec": spec }))?;
        }
        wait_until("both nodes have it", || {
            Ok(stage.api.list("volumeattachments")?.iter().filter(|it| it["status"]["attached"] == true).count() == 2)
        })?;

        without_nfs.publish(&volume, "pod").assert_fails(Code::FailedPrecondition, "modprobe nfsv4");
        unused.publish(&volume, "pod").assert_fails(Code::NotFound, "no workload on node n2");
        let of_server = used.publish(&volume, "pod").expect_err("no filesystem can be mounted");
        assert!(of_server.message().ends_with("(on node n1)"), "{of_server}");

        // A server that did not start keeps neither the disk nor a mount.
        wait_until("the volume can be deleted", || Ok(controller.delete(&volume).is_ok()))?;
        assert!(sandbox.mounts()?.iter().all(|mount| mount.filesystem != "nsfs"));
        Ok(())
    })
}
