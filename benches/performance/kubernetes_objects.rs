//! The objects of a large cluster, as Kubernetes and the controller leave them, and a quick way to store them.

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tonic::transport::Channel;

use crate::harness::*;

const NODE_KEY: &str = "stowage.csi/node";
const CLASS: &str = "stowage";
const STORAGE_API: &str = "storage.k8s.io/v1";

#[derive(Clone, Copy)]
pub struct Objects {
    pub driver: &'static str,
    /// An object of another generation has the same name and another uid, so it replaces this one's.
    pub generation: usize,
}

impl Objects {
    pub const NODES: usize = 100;

    pub fn class(&self) -> Value {
        let fields = json!({ "provisioner": self.driver, "volumeBindingMode": "WaitForFirstConsumer" });
        self.object(STORAGE_API, "StorageClass", CLASS, 0, fields)
    }

    pub fn node(&self, number: usize) -> [Value; 2] {
        let name = node_name(number);
        let status = json!({ "conditions": [{ "type": "Ready", "status": "True" }] });
        let node = json!({ "metadata": { "labels": { NODE_KEY: name } }, "status": status });
        let drivers = json!([{ "name": self.driver, "nodeID": name, "topologyKeys": [NODE_KEY] }]);
        let registry = self.object(STORAGE_API, "CSINode", &name, number, json!({ "spec": { "drivers": drivers } }));
        [self.object("v1", "Node", &name, number, node), registry]
    }

    /// A claim that the scheduler has placed on the first node.
    pub fn waiting(&self, number: usize) -> Value {
        let annotations = json!({
            "volume.beta.kubernetes.io/storage-provisioner": self.driver,
            "volume.kubernetes.io/storage-provisioner": self.driver,
            "volume.kubernetes.io/selected-node": node_name(0),
        });
        let fields = json!({
            "metadata": {
                "namespace": "default", "annotations": annotations, "finalizers": ["kubernetes.io/pvc-protection"],
                "labels": { "app.kubernetes.io/name": "postgres", "app.kubernetes.io/instance": format!("tenant-{number}") },
            },
            "spec": {
                "accessModes": ["ReadWriteOnce"], "storageClassName": CLASS, "resources": { "requests": { "storage": "1Mi" } },
            },
        });
        self.object("v1", "PersistentVolumeClaim", &format!("data-postgres-tenant-{number}"), number, fields)
    }

    /// A claim and its volume.
    pub fn bound(&self, number: usize) -> [Value; 2] {
        let (mut claim, name, node) = (self.waiting(number), volume_name(number), node_name(number));
        let (modes, size) = (claim["spec"]["accessModes"].clone(), claim["spec"]["resources"]["requests"].clone());
        claim["metadata"]["annotations"]["pv.kubernetes.io/bind-completed"] = json!("yes");
        claim["metadata"]["annotations"]["pv.kubernetes.io/bound-by-controller"] = json!("yes");
        claim["spec"]["volumeName"] = json!(name);
        claim["status"] = json!({ "phase": "Bound", "accessModes": modes, "capacity": size });

        let term = json!({ "matchExpressions": [{ "key": NODE_KEY, "operator": "In", "values": [node] }] });
        let handle = if self.driver.starts_with("local") { format!("vol-{number:032x}@{node}") } else { name.clone() };
        let fields = json!({
            "metadata": {
                "annotations": {
                    "pv.kubernetes.io/provisioned-by": self.driver,
                    "volume.kubernetes.io/provisioner-deletion-secret-name": "",
                    "volume.kubernetes.io/provisioner-deletion-secret-namespace": "",
                },
                "finalizers": ["external-provisioner.volume.kubernetes.io/finalizer", "kubernetes.io/pv-protection"],
            },
            "spec": {
                "accessModes": modes, "capacity": size, "storageClassName": CLASS, "persistentVolumeReclaimPolicy": "Delete",
                "claimRef": {
                    "apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": "default",
                    "name": claim["metadata"]["name"], "uid": claim["metadata"]["uid"],
                },
                "csi": { "driver": self.driver, "volumeHandle": handle },
                "nodeAffinity": { "required": { "nodeSelectorTerms": [term] } },
            },
            "status": { "phase": "Bound" },
        });
        [claim, self.object("v1", "PersistentVolume", &name, number, fields)]
    }

    pub fn attachment(&self, number: usize) -> Value {
        let (node, finalizer) = (node_name(number), format!("external-attacher/{}", self.driver.replace('.', "-")));
        let fields = json!({
            "metadata": { "annotations": { "csi.alpha.kubernetes.io/node-id": node }, "finalizers": [finalizer] },
            "spec": { "attacher": self.driver, "nodeName": node, "source": { "persistentVolumeName": volume_name(number) } },
            "status": { "attached": true },
        });
        self.object(STORAGE_API, "VolumeAttachment", &format!("csi-{number:064x}"), number, fields)
    }

    fn object(&self, version: &str, kind: &str, name: &str, number: usize, mut fields: Value) -> Value {
        (fields["apiVersion"], fields["kind"], fields["metadata"]["name"]) = (version.into(), kind.into(), name.into());
        fields["metadata"]["uid"] = uid(self.generation, number).into();
        fields
    }
}

fn uid(generation: usize, number: usize) -> String {
    format!("{generation:08x}-0000-4000-8000-{number:012x}")
}

fn volume_name(number: usize) -> String {
    format!("pvc-{}", uid(0, number))
}

fn node_name(number: usize) -> String {
    format!("node-{}", number % Objects::NODES)
}

/// The two fields of etcd's `PutRequest` that are needed.
#[derive(prost::Message)]
struct Put {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    value: String,
}

/// Writes objects straight into etcd, where the API server finds them. Through the server, each would take one request
/// and its status another.
pub fn plant(api: &ApiServer, objects: impl IntoIterator<Item = Value>) -> Result<()> {
    block_on(async {
        let channel = Channel::from_shared(api.etcd_url().to_owned())?.connect().await?;
        let puts = stream::iter(objects).map(|object| put(channel.clone(), object));
        puts.buffer_unordered(64).try_collect().await
    })
}

async fn put(channel: Channel, object: Value) -> Result<()> {
    let folder = match object["kind"].as_str().context("no kind")? {
        "Node" => "minions".into(),
        "StorageClass" => "storageclasses".into(),
        kind => format!("{}s", kind.to_lowercase()),
    };
    let path = ["namespace", "name"].iter().filter_map(|part| object["metadata"][part].as_str());
    let key = path.fold(format!("/registry/{folder}"), |key, part| format!("{key}/{part}"));
    let (mut etcd, codec) = (tonic::client::Grpc::new(channel), tonic_prost::ProstCodec::<Put, ()>::default());
    etcd.ready().await?;
    let request = tonic::Request::new(Put { key, value: object.to_string() });
    etcd.unary(request, "/etcdserverpb.KV/Put".parse()?, codec).await?;
    Ok(())
}
