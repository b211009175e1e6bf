//! Local volumes that change nodes under their pods, and a cluster that has lost all its objects.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use super::harness::*;
use super::snapshots::{install_with_snapshots, take_snapshot};

const POD: &str = "db-0";
const CLAIM: &str = "data-db-0";
const SQLITE: &str = "sqlite3 -bail -cmd '.timeout 60000' /data/db";

fn stowage(line: &str) -> Result<String> {
    kubectl(&format!("exec --namespace stowage deployment/stowage-controller --container local -- stowage {line}"))
}

/// A node refuses all that moves contents until the kubelet has brought it the controller's key.
fn await_keys(nodes: &[&str]) -> Result<()> {
    nodes.iter().try_for_each(|node| eventually(|| stowage(&format!("node evacuate {node} --cancel"))).map(drop))
}

/// A StatefulSet whose pod writes all the time, has a second volume, and likes `node` best.
fn apply_database(scene: &Scene, class: &str, node: &str) -> Result<()> {
    let tick = "create table if not exists ticks(noise); insert into ticks values(randomblob(4096))";
    let wish = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
    let wishes = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": wish}]});
    let mounts = json!([{"name": "data", "mountPath": "/data"}, {"name": "logs", "mountPath": "/logs"}]);
    let pod = Pod::new(POD, CLAIM)
        .with("volumes", json!([]))
        .with("affinity", json!({"nodeAffinity": wishes}))
        .with_container("volumeMounts", mounts)
        .with_container("command", json!(["sh", "-ec", format!("while :; do {SQLITE} '{tick}'; sleep 0.1; done")]));
    scene.apply(&json!({
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {"name": "db"},
        "spec": {
            "selector": {"matchLabels": {"app": "db"}},
            "template": {"metadata": {"labels": {"app": "db"}}, "spec": pod.0["spec"]},
            "volumeClaimTemplates": [Claim::new("data", class).sized("64Mi").0, Claim::new("logs", "directory").0],
        },
    }))
}

fn start_database(scene: &Scene, class: &str, node: &str) -> Result<()> {
    apply_database(scene, class, node)?;
    scene.await_pod(POD)?;
    ensure!(node_of(scene, POD)? == node, "the scheduler chose another node");
    query(scene, POD, "create table orders(number)").map(drop)
}

fn query(scene: &Scene, pod: &str, sql: &str) -> Result<String> {
    scene.shell(pod, &format!("{SQLITE} '{sql}'"))
}

fn node_of(scene: &Scene, pod: &str) -> Result<String> {
    scene.field(&format!("pod/{pod}"), ".spec.nodeName")
}

fn await_running_off(scene: &Scene, node: &str) -> Result<()> {
    eventually(|| {
        ensure!(node_of(scene, POD)? != node, "the pod is still on {node}");
        scene.shell(POD, "true").map(drop)
    })
}

/// Inserts rows from outside while `work` runs, and returns those that the database acknowledged.
fn under_load(scene: &Scene, work: impl FnOnce() -> Result<()>) -> Result<Vec<u32>> {
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let client = scope.spawn(|| {
            let numbers = (1..).take_while(|_| !is_over.load(Ordering::Relaxed));
            numbers
                .filter(|number| query(scene, POD, &format!("insert into orders values({number})")).is_ok())
                .collect()
        });
        let outcome = work();
        is_over.store(true, Ordering::Relaxed);
        outcome.and(client.join().ok().context("the client panicked"))
    })
}

#[test]
fn a_database_under_load_outlives_its_evacuated_node_with_every_row_and_its_snapshot() -> Result<()> {
    alone(|scene| {
        install_with_snapshots(release::usual_values())?;
        let guest = Guest::join(None)?;
        let node = guest.0.clone();
        release::await_plugin_on(&node)?;
        await_text(&node, || kubectl("get csistoragecapacities --namespace stowage --output json"))?;
        start_database(scene, "stowage-local", &node)?;
        query(scene, POD, "insert into orders values(0)")?;
        let snapshot = take_snapshot(scene, "before", "stowage-local", CLAIM)?;
        let identity =
            || scene.kubectl("get pvc --output jsonpath={.items[*].metadata.uid}{.items[*].spec.volumeName}");
        let claims = identity()?;

        await_keys(&[&NODES[..], &[&node]].concat())?;
        let acknowledged = under_load(scene, || {
            stowage(&format!("node evacuate {node} --yes"))?;
            await_running_off(scene, &node)
        })?;
        let left = LAB.shell(&node, &format!("find {0}/volumes {0}/snapshots -mindepth 1", release::LOCAL_POOL))?;
        assert_eq!(left, "");
        drop(guest);

        assert_eq!(query(scene, POD, "pragma integrity_check")?, "ok");
        let rows = query(scene, POD, "select number from orders")?;
        let lost: Vec<_> = acknowledged.iter().filter(|it| !rows.lines().any(|row| row == it.to_string())).collect();
        assert!(!acknowledged.is_empty() && lost.is_empty(), "of {acknowledged:?}, these are lost: {lost:?}");
        assert_eq!(identity()?, claims);

        let other = NODES.into_iter().find(|it| node_of(scene, POD).is_ok_and(|own| own != *it)).context("no node")?;
        scene.claim(Claim::new("restored", "stowage-local").with("dataSource", snapshot))?;
        scene.start(Pod::new("restored", "restored").on(other))?;
        assert_eq!(query(scene, "restored", "select number from orders")?, "0");

        scene.kubectl("delete volumesnapshots --all --timeout 3m")?;
        stowage(&format!("node forget {node} --yes"))?;
        eventually(|| {
            let left = stowage("snapshot list")? + &kubectl("get volumesnapshotcontents --output name")?;
            ensure!(!left.contains("snapshot-") && !left.contains("snapcontent-"), "left over: {left}");
            Ok(())
        })
    })
}

#[test]
fn a_disruption_budget_holds_a_move_until_it_allows_it() -> Result<()> {
    alone(|scene| {
        release::install(release::usual_values())?;
        start_database(scene, "stowage-local", "k0s")?;
        let (note, pod) = (scene.write_note(POD)?, scene.field("pod/db-0", ".metadata.uid")?);
        scene.kubectl("create poddisruptionbudget keep-db --selector app=db --min-available 1")?;

        await_keys(&["k0s", "stock"])?;
        stowage(&format!("volume move {}/{CLAIM} --to stock --no-wait", scene.namespace))?;

        await_text("keep-db", || stowage("volume list --no-measure --output json"))?;
        assert_eq!(scene.field("pod/db-0", ".metadata.uid")?, pod);
        assert_eq!(scene.field(&format!("pvc/{CLAIM}"), ".status.phase")?, "Bound");

        scene.kubectl("delete poddisruptionbudget keep-db")?;
        await_running_off(scene, "k0s")?;
        assert_eq!(node_of(scene, POD)?, "stock");
        scene.expect_note(POD, &note)
    })
}

#[test]
fn with_move_on_drain_a_drain_is_enough() -> Result<()> {
    alone(|scene| {
        let mut values = release::usual_values();
        values["local"]["storageClasses"]["roaming"] = json!({"parameters": {"moveOnDrain": true}});
        release::install(values)?;
        // The controller is drained too, so its successor must do the work.
        let node = text(
            &list("pods --namespace stowage --selector app.kubernetes.io/component=controller")?[0],
            "/spec/nodeName",
        )
        .to_owned();
        start_database(scene, "roaming", &node)?;
        let note = scene.write_note(POD)?;

        await_keys(&NODES)?;
        let drained = kubectl(&format!("drain {node} --ignore-daemonsets --delete-emptydir-data --timeout 3m"));
        let moved = drained.and_then(|_| await_running_off(scene, &node));
        kubectl(&format!("uncordon {node}"))?;

        moved?;
        scene.expect_note(POD, &note)
    })
}

#[test]
fn a_cluster_with_an_empty_etcd_comes_back_by_adoption() -> Result<()> {
    alone(|scene| {
        release::install(release::usual_values())?;
        start_database(scene, "stowage-local", "k0s")?;
        let note = scene.write_note(POD)?;

        LAB.call(&["rebuild"])?;
        release::submit(&release::usual_values())?;
        release::await_ready()?;
        kubectl(&format!("create namespace {}", scene.namespace))?;
        apply_database(scene, "stowage-local", "stock")?;

        await_text("stowage adopt", || scene.kubectl(&format!("events --for pvc/{CLAIM}")))?;
        assert_eq!(kubectl("get persistentvolumes --output name")?, "");
        stowage("adopt")?;

        scene.await_pod(POD)?;
        assert_eq!(node_of(scene, POD)?, "k0s");
        assert_eq!(query(scene, POD, "pragma integrity_check")?, "ok");
        scene.expect_note(POD, &note)
    })
}

#[test]
fn a_folder_moves_in_through_the_controller_under_its_claims_name() -> Result<()> {
    alone(|scene| {
        release::install(release::usual_values())?;
        let folder = tempfile::tempdir()?;
        std::fs::write(folder.path().join("note"), "from another driver")?;
        let archive = std::process::Command::new("tar").args(["-c", "note"]).current_dir(&folder).output()?.stdout;
        await_keys(&["k0s"])?;

        let import = format!(
            "run kubectl exec -i --namespace stowage deployment/stowage-controller --container local -- \
             stowage volume import old --size 64MiB --node k0s --claim {}/uploads",
            scene.namespace
        );
        LAB.feed(&import.split_whitespace().collect::<Vec<_>>(), str::from_utf8(&archive)?)?;

        scene.start(Pod::new("web", "uploads"))?;
        assert_eq!(node_of(scene, "web")?, "k0s");
        scene.expect_note("web", "from another driver")
    })
}
