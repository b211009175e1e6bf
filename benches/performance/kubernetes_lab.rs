//! Pods' start and a node pod's memory on real kubelets, with the chart's defaults.
//! These need the Kubernetes lab up and the image loaded: see `docs/testing.md`.

#[allow(dead_code, unused_imports, reason = "the scenarios' harness has more than a benchmark needs")]
#[path = "../../tests/clusters/kubernetes/harness/mod.rs"]
mod cluster;

use std::time::{SystemTime, UNIX_EPOCH};

use cluster::release::{self, LOCAL_POOL};
use cluster::*;

use crate::Options;
use crate::report::{Row, Target};
use crate::turns::in_turns;

const PODS: usize = 20;
const ROUNDS: usize = 5;
const VOLUMES: usize = 1000;
const CLASS: &str = "stowage-local";
const HOST_PATHS: &str = "/var/lib/host-paths";

#[derive(Clone, Copy)]
enum Storage {
    HostPath,
    /// Claims for `hostPath` volumes that exist already: what Kubernetes itself spends on a claim, with no driver.
    ReadyMade,
    Stowage,
}

pub fn first_writes(_: &Options) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    alone(|scene| {
        release::install(json!({}))?;
        scene.apply(&json!({
            "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": { "name": "ready-made" },
            "provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer",
        }))?;
        let time = |storage| move || until_all_have_written(scene, storage);
        let [stowage, bare, claimed] = in_turns(
            ROUNDS,
            [&mut time(Storage::Stowage), &mut time(Storage::HostPath), &mut time(Storage::ReadyMade)],
        )?;
        let work = "20 claims to each pod's first write";
        rows = vec![
            Row::new(work, stowage.ratio_to(&bare), "times `hostPath`", Target::AtMost(1.15))
                .detail(format!("{stowage} against {bare}")),
            Row::new("The same", stowage.ratio_to(&claimed), "times claims for ready-made volumes", Target::None)
                .detail(format!("{stowage} against {claimed}")),
        ];
        println!("seconds in each round:\n stowage {stowage:.1?}\n hostPath {bare:.1?}\n ready-made {claimed:.1?}");
        Ok(())
    })?;
    Ok(rows)
}

/// The seconds until the last pod's write, by the time of its file.
fn until_all_have_written(scene: &Scene, storage: Storage) -> Result<f64> {
    let round = unique("round");
    let names: Vec<_> = (0..PODS).map(|number| format!("{round}-{number}")).collect();
    if let Storage::ReadyMade = storage {
        create(scene, names.iter().map(|name| ready_made(name)))?;
    }
    let start = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs_f64();
    create(scene, names.iter().flat_map(|name| workload(name, &round, storage)))?;
    scene.kubectl("wait pods --all --for condition=Ready --timeout 3m")?;

    // The files in an image show only where it is mounted.
    let published = "$(findmnt -rno TARGET | grep '~csi/.*/mount$')";
    let find = format!("mkdir -p {HOST_PATHS}; find {published} {HOST_PATHS} -name {round} -printf '%T@ '");
    let last = eventually(|| {
        let times = NODES.iter().map(|node| LAB.shell(node, &find)).collect::<Result<Vec<_>>>()?.join(" ");
        let times = times.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        ensure!(times.len() == PODS, "{} pods have written", times.len());
        Ok(times.into_iter().fold(start, f64::max))
    })?;

    clear(scene)?;
    Ok(last - start)
}

fn workload(name: &str, file: &str, storage: Storage) -> Vec<Value> {
    let script = format!("echo written >/data/{file}; trap 'exit 0' TERM; sleep 1d & wait");
    let pod = Pod::new(name, name).with_container("command", json!(["sh", "-c", script]));
    match storage {
        Storage::HostPath => vec![pod.with("volumes", json!([{ "name": "data", "hostPath": host_path(name) }])).0],
        Storage::ReadyMade => vec![Claim::new(name, "ready-made").0, pod.0],
        Storage::Stowage => vec![Claim::new(name, CLASS).sized("1Mi").0, pod.0],
    }
}

fn host_path(name: &str) -> Value {
    json!({ "path": format!("{HOST_PATHS}/{name}"), "type": "DirectoryOrCreate" })
}

fn ready_made(name: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": name, "labels": { "ready-made": "true" } },
        "spec": {
            "accessModes": ["ReadWriteOnce"], "capacity": { "storage": "1Gi" }, "storageClassName": "ready-made",
            "hostPath": host_path(name),
        },
    })
}

pub fn node_memory(_: &Options) -> Result<Vec<Row>> {
    let (mut rows, node) = (Vec::new(), NODES[0]);
    alone(|scene| {
        release::install(json!({}))?;
        scene.start_with_claim("in-use", CLASS, node)?;
        let placed = |number| {
            let mut claim = Claim::new(&format!("idle-{number}"), CLASS).sized("1Mi").0;
            claim["metadata"]["annotations"] = json!({ "volume.kubernetes.io/selected-node": node });
            claim
        };
        create(scene, (1..VOLUMES).map(placed))?;
        eventually(|| {
            let count: usize = LAB.shell(node, &format!("ls {LOCAL_POOL}/volumes | wc -l"))?.parse()?;
            ensure!(count >= VOLUMES, "the pool has {count} volumes");
            Ok(())
        })?;

        let mebibytes = |field: &str| {
            let script = format!("awk '/^{field}/ {{ print $2 / 1024 }}' /proc/$(pgrep -of -- '--mode[=]node')/status");
            anyhow::Ok(LAB.shell(node, &script)?.parse::<f64>()?)
        };
        let row = Row::new("Node pod that has made 1,000 volumes", mebibytes("VmRSS")?, "MiB", Target::AtMost(20.0));
        rows.push(row.detail(format!("{:.1} MiB anonymous", mebibytes("RssAnon")?)));
        clear(scene)
    })?;
    Ok(rows)
}

fn create(scene: &Scene, objects: impl Iterator<Item = Value>) -> Result<()> {
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": objects.collect::<Vec<_>>() });
    let create = ["run", "kubectl", "create", "--validate=false", "--namespace", &scene.namespace, "--filename", "-"];
    LAB.feed(&create, &list.to_string()).map(drop)
}

/// Quicker than [`Scene::clear`], which looks for each volume's traces on each node.
fn clear(scene: &Scene) -> Result<()> {
    scene.kubectl("delete pods,persistentvolumeclaims --all --wait=false")?;
    kubectl("delete persistentvolumes --selector ready-made --wait=false")?;
    eventually(|| {
        let owners = kubectl("get persistentvolumes --output jsonpath={..claimRef.namespace}")?;
        ensure!(!owners.contains(&scene.namespace), "volumes are left");
        ensure!(scene.kubectl("get pods --output name")?.is_empty(), "pods are left");
        Ok(())
    })
}
