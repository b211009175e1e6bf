//! A control plane, and nodes that are no more than a Node, a CSINode and a heartbeat.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::config::Kubeconfig;
use serde_json::{Value, json};

use crate::harness::*;

/// In use on every node, and never to be touched.
pub const FOREIGN_VOLUME: &str = "kubernetes.io/csi/other.example.com^theirs";
const CONTROLLERS: [&str; 3] = ["attachdetach", "persistentvolume-binder", "replicaset"];
const BEAT: Duration = Duration::from_millis(500);

pub struct Stage {
    pub api: ApiServer,
    driver: &'static str,
    beating: Arc<Mutex<BTreeSet<String>>>,
}

impl Stage {
    /// Each node comes with the id that the driver has for it.
    pub fn start(sandbox: &Sandbox, driver: &'static str, nodes: &[(&str, &str)], lease_seconds: u32) -> Result<Self> {
        let mut api = ApiServer::start(sandbox)?;
        api.start_controllers(&CONTROLLERS)?;
        api.start_client("kube-scheduler", &["--leader-elect=false", "--secure-port=0"])?;
        let node = |(name, id): &(&str, &str)| {
            let managed = json!({ "volumes.kubernetes.io/controller-managed-attach-detach": "true" });
            let metadata = json!({ "name": name, "labels": { "name": name }, "annotations": managed });
            let spec = json!({ "drivers": [{ "name": driver, "nodeID": id }] });
            [
                json!({ "apiVersion": "v1", "kind": "Node", "metadata": metadata }),
                json!({ "apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": { "name": name }, "spec": spec }),
            ]
        };
        api.apply(list(nodes.iter().flat_map(node)))?;
        let stage = Self { api, driver, beating: Arc::default() };
        for (name, _) in nodes {
            let status = json!({ "allocatable": { "pods": "110" }, "volumesInUse": [FOREIGN_VOLUME] });
            stage.api.patch_status(&format!("node/{name}"), status)?;
            stage.set_ready(name, true)?;
            stage.set_beating(name, true);
        }
        block_on(async {
            let config = Kubeconfig::read_from(stage.api.kubeconfig())?;
            let client = kube::Config::from_custom_kubeconfig(config, &Default::default()).await?.try_into()?;
            tokio::spawn(renew_leases(client, Arc::downgrade(&stage.beating), lease_seconds));
            anyhow::Ok(())
        })?;
        Ok(stage)
    }

    /// Makes `driver` a controller of this cluster, with no more rights than the chart gives it.
    pub fn controller(&self, driver: DriverBuilder) -> Result<DriverBuilder> {
        let variables =
            [("STOWAGE_KUBERNETES", "true"), ("STOWAGE_MODE", "controller"), ("STOWAGE_NAMESPACE", "default")];
        let driver = variables.into_iter().fold(driver, |driver, (name, value)| driver.env(name, value));
        let chart = repository("deploy/helm/stowage");
        let values = "--set=linstor.enabled=true,linstor.controllers={http://localhost}";
        let roles = "--show-only=templates/*rbac.yaml";
        self.api.apply(cmd!("helm", "template", "stowage", chart, "--namespace=default", values, roles)?)?;
        Ok(driver.env("KUBECONFIG", self.api.kubeconfig_of("default", "stowage-controller")?))
    }

    pub fn set_beating(&self, node: &str, is_beating: bool) {
        let mut beating = self.beating.lock().expect("no beat has panicked");
        let _ = if is_beating { beating.insert(node.into()) } else { beating.remove(node) };
    }

    pub fn set_ready(&self, node: &str, is_ready: bool) -> Result<()> {
        let ready = json!({ "type": "Ready", "status": if is_ready { "True" } else { "Unknown" } });
        self.api.patch_status(&format!("node/{node}"), json!({ "conditions": [ready] }))
    }

    /// A claim and a PersistentVolume, both called `name`.
    pub fn claim(&self, name: &str, handle: &str) -> Result<()> {
        let (modes, size) = (["ReadWriteOnce"], json!({ "storage": "1Gi" }));
        self.api.apply(list([
            json!({
                "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": name },
                "spec": { "accessModes": modes, "capacity": size, "csi": { "driver": self.driver, "volumeHandle": handle } },
            }),
            json!({
                "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": { "name": name },
                "spec": { "accessModes": modes, "volumeName": name, "resources": { "requests": size } },
            }),
        ]))
    }

    /// Runs one replica that would rather be on `node` than anywhere else. Returns its pod once it has `claim` mounted.
    pub fn deploy(&self, claim: &str, node: &str, adjust: impl FnOnce(&mut Value)) -> Result<String> {
        let mut template = pod(claim, node);
        adjust(&mut template);
        self.api.apply(json!({
            "apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": { "name": claim },
            "spec": { "selector": { "matchLabels": { "app": claim } }, "template": template },
        }))?;
        self.mount(claim, node)
    }

    /// As [`Self::deploy`], with no controller behind the pod.
    pub fn run_bare_pod(&self, claim: &str, node: &str) -> Result<String> {
        let mut pod = pod(claim, node);
        (pod["apiVersion"], pod["kind"], pod["metadata"]["name"]) = ("v1".into(), "Pod".into(), claim.into());
        self.api.apply(pod)?;
        self.mount(claim, node)
    }

    /// Does what a kubelet does once the volume is attached, and returns the name of the pod.
    fn mount(&self, claim: &str, node: &str) -> Result<String> {
        let name = self.wait_until_attached(claim, node)?;
        let add = json!([{ "op": "add", "path": "/status/volumesInUse/-", "value": name }]).to_string();
        self.api.kubectl(&["patch", "node", node, "--subresource=status", "--type=json", "--patch", &add])?;
        Ok(self.pod_of(claim)?.0)
    }

    /// Waits for what a kubelet waits for, and returns Kubernetes' name for the volume.
    pub fn wait_until_attached(&self, claim: &str, node: &str) -> Result<String> {
        let volume = self.api.get(&format!("pv/{claim}"))?;
        let handle = volume["spec"]["csi"]["volumeHandle"].as_str().context("the volume has no handle")?;
        let name = format!("kubernetes.io/csi/{}^{handle}", self.driver);
        self.api.wait_for(&format!("node/{node}"), &format!("has {claim} attached"), |node| {
            node["status"]["volumesAttached"].as_array().is_some_and(|all| all.iter().any(|one| one["name"] == name))
        })?;
        Ok(name)
    }

    /// The name and the node of the only pod that uses `claim`.
    pub fn pod_of(&self, claim: &str) -> Result<(String, String)> {
        let columns = "--output=jsonpath={.items[*].metadata.name} {.items[*].spec.nodeName}";
        let found = self.api.kubectl(&["get", "pods", &format!("--selector=app={claim}"), columns])?;
        let [pod, node] = found.split_whitespace().collect::<Vec<_>>()[..] else {
            bail!("{claim} has the pods {found:?}")
        };
        Ok((pod.into(), node.into()))
    }

    pub fn taints(&self, node: &str) -> Result<Value> {
        Ok(self.api.get(&format!("node/{node}"))?["spec"]["taints"].take())
    }

    pub fn own_taint(&self) -> Value {
        json!({ "key": format!("{}/lost", self.driver), "effect": "NoSchedule" })
    }

    /// The pod is where it was, with its volume, and its node has no taint.
    pub fn expect_untouched(&self, claim: &str, pod: &str, node: &str) -> Result<()> {
        self.expect_in_place(claim, pod, node)?;
        ensure!(self.taints(node)?.is_null(), "{node} is tainted");
        Ok(())
    }

    pub fn expect_in_place(&self, claim: &str, pod: &str, node: &str) -> Result<()> {
        ensure!(self.pod_of(claim)? == (pod.into(), node.into()), "{pod} has been replaced");
        ensure!(self.api.get(&format!("pod/{pod}"))?["metadata"]["deletionTimestamp"].is_null(), "{pod} is deleted");
        let name = self.wait_until_attached(claim, node)?;
        let in_use = self.api.get(&format!("node/{node}"))?["status"]["volumesInUse"].take();
        ensure!(in_use.as_array().is_some_and(|all| all.contains(&name.into())), "{claim} is not in use: {in_use}");
        Ok(())
    }

    pub fn wait_until_said(&self, name: &str, reason: &str, fragment: &str) -> Result<()> {
        wait_until(&format!("{name} has the event {reason} with {fragment:?}"), || {
            let own = format!("--field-selector=involvedObject.name={name},reason={reason}");
            Ok(self.api.kubectl(&["get", "events", &own, "--output=jsonpath={..message}"])?.contains(fragment))
        })
    }

    /// How often an Event with this reason has been recorded about `name`.
    pub fn times_said(&self, name: &str, reason: &str) -> Result<u64> {
        let events = self.api.list("events")?;
        let own = events.iter().filter(|event| event["involvedObject"]["name"] == name && event["reason"] == reason);
        Ok(own.filter_map(|event| event["count"].as_u64()).sum())
    }
}

fn list(items: impl IntoIterator<Item = Value>) -> Value {
    json!({ "apiVersion": "v1", "kind": "List", "items": items.into_iter().collect::<Vec<_>>() })
}

fn pod(claim: &str, node: &str) -> Value {
    let term = json!({ "matchExpressions": [{ "key": "name", "operator": "In", "values": [node] }] });
    let wish = json!({ "preferredDuringSchedulingIgnoredDuringExecution": [{ "weight": 100, "preference": term }] });
    json!({
        "metadata": { "labels": { "app": claim } },
        "spec": {
            "affinity": { "nodeAffinity": wish },
            "containers": [{ "name": "app", "image": "app", "volumeMounts": [{ "name": "data", "mountPath": "/data" }] }],
            "volumes": [{ "name": "data", "persistentVolumeClaim": { "claimName": claim } }],
        },
    })
}

/// Gives a pod a second volume to write to.
pub fn add_volume(pod: &mut Value, mut volume: Value) {
    volume["name"] = "second".into();
    let spec = &mut pod["spec"];
    spec["volumes"] = json!([spec["volumes"][0], volume]);
    let mounts = &mut spec["containers"][0]["volumeMounts"];
    *mounts = json!([mounts[0], { "name": "second", "mountPath": "/second" }]);
}

async fn renew_leases(client: kube::Client, beating: Weak<Mutex<BTreeSet<String>>>, seconds: u32) {
    let leases = kube::Api::<Lease>::namespaced(client, "kube-node-lease");
    while let Some(nodes) = beating.upgrade().and_then(|nodes| Some(nodes.lock().ok()?.clone())) {
        for node in nodes {
            let spec = json!({ "leaseDurationSeconds": seconds, "renewTime": MicroTime(Timestamp::now()) });
            let metadata = json!({ "name": node });
            let lease =
                json!({ "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec });
            if let Err(error) = leases.patch(&node, &PatchParams::apply("kubelet"), &Patch::Apply(lease)).await {
                eprintln!("{node} missed a beat: {error}");
            }
        }
        tokio::time::sleep(BEAT).await;
    }
}
