//! Scheduled backups of a running database, and the way back once its node is gone.

use super::harness::*;

const POD: &str = "db-0";
const CLAIM: &str = "data-db-0";
const SQLITE: &str = "sqlite3 -bail -cmd '.timeout 60000' /data/db";

/// Makes a folder that all nodes share and a password, and returns the `backup` values.
pub fn repository() -> Result<Value> {
    let (folder, secret) = (unique("/srv/backups"), unique("backup"));
    LAB.shell("stock", &format!("mkdir {folder}"))?;
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "stowage"}});
    LAB.feed(&["run", "kubectl", "apply", "--filename", "-"], &namespace.to_string())?;
    kubectl(&format!("create secret generic {secret} --namespace stowage --from-literal RESTIC_PASSWORD=for-the-lab"))?;
    Ok(json!({"repository": folder, "existingSecret": secret}))
}

pub fn stowage(backend: &str, line: &str) -> Result<String> {
    kubectl(&format!("exec --namespace stowage deployment/stowage-controller --container {backend} -- stowage {line}"))
}

fn query(scene: &Scene, sql: &str) -> Result<String> {
    scene.shell(POD, &format!("{SQLITE} \"{sql}\""))
}

/// A StatefulSet whose pod writes all the time, and likes `node` best.
fn start_database(scene: &Scene, node: &str) -> Result<()> {
    let tick = "create table if not exists ticks(noise); insert into ticks values(randomblob(4096))";
    let wish = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
    let wishes = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": wish}]});
    let pod = Pod::new(POD, CLAIM)
        .with("volumes", json!([]))
        .with("affinity", json!({"nodeAffinity": wishes}))
        .with_container("command", json!(["sh", "-ec", format!("while :; do {SQLITE} '{tick}'; sleep 0.1; done")]));
    scene.apply(&json!({
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {"name": "db"},
        "spec": {
            "selector": {"matchLabels": {"app": "db"}},
            "template": {"metadata": {"labels": {"app": "db"}}, "spec": pod.0["spec"]},
            "volumeClaimTemplates": [Claim::new("data", "stowage-local").sized("64Mi").0],
        },
    }))?;
    scene.await_pod(POD)?;
    ensure!(scene.field(&format!("pod/{POD}"), ".spec.nodeName")? == node, "the scheduler chose another node");
    Ok(())
}

#[test]
fn a_database_is_backed_up_on_schedule_and_one_command_brings_it_back_from_a_destroyed_node() -> Result<()> {
    alone(|scene| {
        let guest = Guest::join(None)?;
        let node = guest.0.as_str();
        let mut backup = repository()?;
        backup["schedule"] = json!("10s");
        let elsewhere = json!({"nodeSelector": {"kubernetes.io/hostname": "stock"}});
        // An upgrade would replace the node pods one at a time.
        release::uninstall()?;
        release::install(json!({"backup": backup, "controller": elsewhere}))?;
        // The scheduler takes the first node whose capacity it sees.
        await_text(node, || kubectl("get csistoragecapacities --namespace stowage --output json"))?;
        start_database(scene, node)?;
        let order = unique("order");
        query(scene, &format!("create table orders(name); insert into orders values('{order}')"))?;

        // The first that ends from now on may have begun before the order.
        let count = || {
            let of_claim = format!("--field-selector reason=BackedUp,involvedObject.name={CLAIM}");
            let count = scene.kubectl(&format!("get events {of_claim} --output jsonpath={{.items[*].count}}"))?;
            Result::<u32>::Ok(count.parse().unwrap_or_default())
        };
        let before = count()?;
        eventually(|| {
            ensure!(count()? >= before + 2, "the claim has not had two more BackedUp events");
            Ok(())
        })?;
        let restarts = scene.field(&format!("pod/{POD}"), ".status.containerStatuses[0].restartCount")?;
        assert_eq!(restarts, "0", "a write failed during a backup");
        let identity = || scene.field(&format!("pvc/{CLAIM}"), ".metadata.uid");
        let claim = identity()?;

        LAB.call(&["destroy", node])?;
        let report = stowage("local", &format!("node recover {node} --yes"))?;

        assert!(report.contains(&format!("{}/{CLAIM}", scene.namespace)), "{report}");
        scene.await_pod(POD)?;
        assert_ne!(scene.field(&format!("pod/{POD}"), ".spec.nodeName")?, node);
        assert_eq!(identity()?, claim);
        assert_eq!(query(scene, "pragma integrity_check")?, "ok");
        assert_eq!(query(scene, "select name from orders")?, order);

        drop(guest);
        scene.clear()?;
        assert!(stowage("local", "backup list")?.contains(CLAIM), "the backups went with their claim");
        release::uninstall()
    })
}
