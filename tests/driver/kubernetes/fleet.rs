//! Two nodes and a controller, under Kubernetes' own volume controllers. No kubelet runs, so no pod starts.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::cluster::{DRIVER, charts_permissions_with};
use crate::harness::*;

pub const NODE_KEY: &str = "stowage.csi/node";
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const CONTROLLERS: [&str; 3] = ["persistentvolume-binder", "ephemeral-volume", "garbagecollector"];

pub struct Fleet {
    pub api: ApiServer,
    /// `small` has a pool of 64 MiB, and `large` one of 512 MiB.
    pub small: Driver,
    pub large: Driver,
    pub controller: Driver,
    peers: String,
}

impl Fleet {
    pub fn start(sandbox: &Sandbox) -> Result<Self> {
        Self::start_with(sandbox, None)
    }

    /// With `backups`, the nodes are no controllers, or one of them might schedule the backups.
    pub fn start_with(sandbox: &Sandbox, backups: Option<&Repository>) -> Result<Self> {
        let mut api = ApiServer::start(sandbox)?;
        api.start_controllers(&CONTROLLERS)?;
        fs::write(sandbox.path("peer-secret"), "the secret that this fleet shares")?;
        let addresses = [(); 2].map(|()| sandbox.free_address().to_string());
        let node = |name, address: &str, size| {
            let disk = sandbox.folder(format!("{name}-disk"))?;
            cmd!("mount", "-t", "tmpfs", "-o", size, "tmpfs", &disk)?;
            register(&api, name)?;
            let node = peer(sandbox, name).pool(disk.join("pool")).flags(["--peer-listen", address]);
            backups.into_iter().fold(node, |node, it| it.on(node).flags(["--mode=node"])).start()
        };
        let (small, large) = (node("small", &addresses[0], "size=64m")?, node("large", &addresses[1], "size=512m")?);
        let peers = addresses.join(",");
        let controller = controller(sandbox, &api, "controller", &peers, backups)?.start()?;
        Ok(Self { api, small, large, controller, peers })
    }

    pub fn another_controller(&self, sandbox: &Sandbox, name: &str) -> Result<DriverBuilder> {
        controller(sandbox, &self.api, name, &self.peers, None)
    }

    pub fn start_scheduler(&mut self) -> Result<()> {
        self.api.start_client("kube-scheduler", &["--leader-elect=false", "--secure-port=0"])
    }

    /// How many volumes `small` and `large` hold.
    pub fn volume_counts(&self) -> Result<[usize; 2]> {
        Ok([self.small.pool_entries("volumes")?.len(), self.large.pool_entries("volumes")?.len()])
    }

    /// `fields` is merged into the class.
    pub fn add_class(&self, name: &str, fields: Value) -> Result<()> {
        self.add("storage.k8s.io/v1", "StorageClass", name, merged(json!({ "provisioner": DRIVER }), fields))
    }

    pub fn add_waiting_class(&self, name: &str, parameters: Value) -> Result<()> {
        self.add_class(name, json!({ "volumeBindingMode": "WaitForFirstConsumer", "parameters": parameters }))
    }

    /// `fields` is merged into the spec of a claim for 16 MiB.
    pub fn add_claim(&self, name: &str, class: &str, fields: Value) -> Result<()> {
        self.add("v1", "PersistentVolumeClaim", name, json!({ "spec": claim_spec(class, fields) }))
    }

    /// A pod with one volume, `data`, that the scheduler puts on `favourite` whenever it can.
    pub fn add_pod(&self, name: &str, favourite: &str, volume: Value) -> Result<()> {
        let wish = json!({ "matchExpressions": [{ "key": NODE_KEY, "operator": "In", "values": [favourite] }] });
        let wishes = json!([{ "weight": 100, "preference": wish }]);
        let spec = json!({
            "containers": [{ "name": "main", "image": "none" }],
            "volumes": [merged(json!({ "name": "data" }), volume)],
            "affinity": { "nodeAffinity": { "preferredDuringSchedulingIgnoredDuringExecution": wishes } },
        });
        self.add("v1", "Pod", name, json!({ "spec": spec }))
    }

    /// Gives the claim a pod of the same name, and waits for the node that the pod gets.
    pub fn schedule(&self, claim: &str, favourite: &str) -> Result<String> {
        self.add_pod(claim, favourite, json!({ "persistentVolumeClaim": { "claimName": claim } }))?;
        self.node_of_pod(claim)
    }

    pub fn node_of_pod(&self, pod: &str) -> Result<String> {
        let pod = self.api.wait_for(&format!("pod/{pod}"), "has a node", |pod| pod["spec"]["nodeName"].is_string())?;
        Ok(text(&pod["spec"]["nodeName"]))
    }

    /// Chooses a node, as the scheduler would.
    pub fn select(&self, claim: &str, node: &str) -> Result<()> {
        self.api.patch(&format!("pvc/{claim}"), json!({ "metadata": { "annotations": { SELECTED_NODE: node } } }))
    }

    pub fn wait_until_sent_back(&self, claim: &str) -> Result<()> {
        let is_unplaced = |claim: &Value| claim["metadata"]["annotations"][SELECTED_NODE].is_null();
        self.api.wait_for(&format!("pvc/{claim}"), "has no node", is_unplaced).map(drop)
    }

    /// Waits until the claim is bound, and returns its PersistentVolume.
    pub fn bound(&self, claim: &str) -> Result<Value> {
        let claim = self.api.wait_for(&format!("pvc/{claim}"), "is bound", |one| one["status"]["phase"] == "Bound")?;
        self.api.get(&format!("pv/{}", text(&claim["spec"]["volumeName"])))
    }

    pub fn expect_failure(&self, claim: &str, words: &str) -> Result<()> {
        let message = self.api.wait_for_event(claim, "ProvisioningFailed")?;
        ensure!(message.contains(words), "{claim} failed with {message:?}, which lacks {words:?}");
        Ok(())
    }

    pub fn wait_until_no_order_is_left(&self) -> Result<()> {
        wait_until("no order is left", || Ok(self.api.kubectl(&["get", "configmaps", "--output=name"])?.is_empty()))
    }

    /// Takes one right from the controller, and returns the patch of `role` that gives it back.
    pub fn forbid(&self, role: &str, resource: &str, verb: &str) -> Result<Value> {
        let rules = self.api.get(role)?["rules"].take();
        let mut fewer = rules.clone();
        for rule in fewer.as_array_mut().into_iter().flatten().filter(|rule| rule["resources"][0] == resource) {
            rule["verbs"].as_array_mut().context("no verbs")?.retain(|allowed| allowed != verb);
        }
        ensure!(fewer != rules, "{role} does not allow {verb} on {resource}");
        self.api.patch(role, json!({ "rules": fewer }))?;
        // The API server decides from a cache.
        let question = ["auth", "can-i", verb, resource, "--as=system:serviceaccount:default:stowage-controller"];
        wait_until("the right is gone", || Ok(self.api.kubectl(&question).is_err()))?;
        Ok(json!({ "rules": rules }))
    }

    pub fn add(&self, version: &str, kind: &str, name: &str, fields: Value) -> Result<()> {
        self.api.apply(manifest(version, kind, name, fields))
    }
}

/// The folder of a claim's directory volume, which must lie on `node`.
pub fn data_of(fleet: &Fleet, node: &Driver, claim: &str) -> Result<PathBuf> {
    let handle = text(&fleet.bound(claim)?["spec"]["csi"]["volumeHandle"]);
    let key = node.pool_entries("volumes")?.into_iter().find(|key| handle.contains(key));
    Ok(node.pool().join("volumes").join(key.context("the volume is on another node")?).join("data"))
}

pub fn claim_spec(class: &str, fields: Value) -> Value {
    merged(merged(json!({ "storageClassName": class, "accessModes": ["ReadWriteOnce"] }), sized("16Mi")), fields)
}

pub fn sized(size: &str) -> Value {
    json!({ "resources": { "requests": { "storage": size } } })
}

/// The one node that a PersistentVolume is tied to.
pub fn node_of(volume: &Value) -> String {
    let terms = &volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"];
    let node = &terms[0]["matchExpressions"][0]["values"][0];
    assert_eq!(*terms, json!([{ "matchExpressions": [{ "key": NODE_KEY, "operator": "In", "values": [node] }] }]));
    text(node)
}

/// As `kubectl` names a PersistentVolume.
pub fn pv(volume: &Value) -> String {
    format!("pv/{}", text(&volume["metadata"]["name"]))
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

/// What a kubelet writes once the driver has registered with it.
fn register(api: &ApiServer, node: &str) -> Result<()> {
    let metadata = json!({ "name": node, "labels": { NODE_KEY: node } });
    api.apply(manifest("v1", "Node", node, json!({ "metadata": metadata })))?;
    let room = json!({ "pods": "100", "cpu": "8", "memory": "8Gi" });
    api.patch_status(&format!("node/{node}"), json!({ "capacity": room, "allocatable": room }))?;
    let drivers = json!([{ "name": DRIVER, "nodeID": node, "topologyKeys": [NODE_KEY] }]);
    api.apply(manifest("storage.k8s.io/v1", "CSINode", node, json!({ "spec": { "drivers": drivers } })))
}

fn peer(sandbox: &Sandbox, name: &str) -> DriverBuilder {
    sandbox.node(name).env("STOWAGE_PEER_SECRET_FILE", sandbox.path("peer-secret"))
}

fn controller(
    sandbox: &Sandbox,
    api: &ApiServer,
    name: &str,
    peers: &str,
    backups: Option<&Repository>,
) -> Result<DriverBuilder> {
    let flags = ["--mode=controller", "--kubernetes", "--namespace=default", "--peers", peers];
    let values = backups.map_or("", |_| "backup.repository=/mnt/nas/backups");
    let controller = peer(sandbox, name).flags(flags).env("KUBECONFIG", charts_permissions_with(api, values)?);
    Ok(backups.into_iter().fold(controller, |controller, it| it.on(controller)))
}

fn manifest(version: &str, kind: &str, name: &str, fields: Value) -> Value {
    merged(json!({ "apiVersion": version, "kind": kind, "metadata": { "name": name } }), fields)
}

fn merged(mut base: Value, fields: Value) -> Value {
    for (key, value) in fields.as_object().into_iter().flatten() {
        base[key] = value.clone();
    }
    base
}
