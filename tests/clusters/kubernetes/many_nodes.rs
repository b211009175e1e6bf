//! `ReadWriteMany` claims that are served over NFS. The machine may have no NFS client, so the pods run on an emulated
//! node.

use super::harness::*;
use super::linstor::site::{CLASS, Site};

/// Any error ends it, and closing the file sends each line to the server.
const SCRIPT: &str = r#"
    trap 'exit 0' TERM
    while sleep 3; do echo "$HOSTNAME-$((count += 1))" >>"/data/$HOSTNAME"; done"#;

/// The two pods of a Deployment. Each numbers the lines of a file that has its name.
struct Writers<'a> {
    scene: &'a Scene,
    pods: [String; 2],
}

impl<'a> Writers<'a> {
    fn deploy(scene: &'a Scene, claim: Claim, node: &str, user: Value) -> Result<Self> {
        scene.claim(claim.sized("1Gi").with("accessModes", json!(["ReadWriteMany"])))?;
        let pod = Pod::new("writer", "data").on(node).with_container("command", json!(["sh", "-ec", SCRIPT]));
        let (labels, pod) = (json!({"app": "writer"}), pod.with("securityContext", user));
        let template = json!({"metadata": {"labels": labels}, "spec": pod.0["spec"]});
        scene.apply(&json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "writer"},
            "spec": {"replicas": 2, "selector": {"matchLabels": labels}, "template": template},
        }))?;
        scene.kubectl("rollout status deployment/writer --timeout 10m")?;
        let names = scene.field("pods", ".items[*].metadata.name")?;
        let (first, second) = names.split_once(' ').context("there are not two pods")?;
        let kind = scene.shell(first, r#"awk '$2 == "/data" { print $3 }' /proc/mounts"#)?;
        ensure!(kind == "nfs4", "/data is {kind}");
        Ok(Self { scene, pods: [first.into(), second.into()] })
    }

    /// Waits until each pod reads a new line of the other's, and returns those lines. No pod may have met an error.
    fn expect_progress(&self) -> Result<[String; 2]> {
        let [first, second] = &self.pods;
        let lines = [self.await_new_line(first, second)?, self.await_new_line(second, first)?];
        assert_eq!(self.scene.field("pods", ".items[*].status.containerStatuses[0].restartCount")?, "0 0");
        Ok(lines)
    }

    fn await_new_line(&self, writer: &str, reader: &str) -> Result<String> {
        // The limit is kept outside the pod. Busybox's `timeout` leaves the writer a child, and a signal that comes during
        // the server's grace period fails an `open` with EINTR.
        let namespace = &self.scene.namespace;
        let line = format!("run timeout 180 kubectl exec --namespace {namespace} {reader} -- cat /data/{writer}");
        let read = || LAB.call(&line.split(' ').collect::<Vec<_>>());
        let known = patiently(read)?.lines().count();
        let journal = patiently(|| {
            let journal = read()?;
            // The next line may have been on its way already.
            ensure!(journal.lines().count() > known + 1, "{writer} has stopped after {known} lines");
            Ok(journal)
        })?;
        let mut lines: Vec<_> = (1..=journal.lines().count()).map(|count| format!("{writer}-{count}")).collect();
        ensure!(journal == lines.join("\n"), "lines are lost or repeated:\n{journal}");
        lines.pop().context("no line")
    }
}

/// Returns once the node's plugin has been replaced by one that is ready.
fn replace_plugin(backend: &str, node: &str) -> Result<()> {
    let plugin = format!(
        "pods --namespace stowage --selector app.kubernetes.io/component={backend}-node \
         --field-selector spec.nodeName={node}"
    );
    ensure!(kubectl(&format!("delete {plugin} --timeout 5m"))?.contains("deleted"), "{node} has no plugin");
    patiently(|| kubectl(&format!("wait {plugin} --for condition=Ready")).map(drop))
}

/// The mounts of exports and uplinks are named after neither the volume nor its claim, so `clear` does not see them.
fn expect_clearing_to_end_nfs(scene: &Scene, nodes: &[&str]) -> Result<()> {
    let traces = |node| {
        let mut traces = LAB.mounts(node)?;
        traces.retain(|mount| mount.contains("/nfs/") || mount.contains(" nfs4 "));
        traces.extend(LAB.shell(node, "grep -lsx ganesha.nfsd /proc/[0-9]*/comm || true")?.lines().map(String::from));
        Result::<_>::Ok(traces)
    };
    for node in nodes {
        ensure!(!traces(node)?.is_empty(), "{node} shows no sign of NFS while the pods run");
    }
    scene.clear()?;
    eventually(|| {
        for node in nodes {
            let traces = traces(node)?;
            ensure!(traces.is_empty(), "{node} still has {traces:#?}");
        }
        Ok(())
    })
}

#[test]
fn pods_share_a_replicated_claim_through_a_restart_of_its_server() -> Result<()> {
    alone(|scene| {
        release::uninstall()?;
        let guest = Guest::join_emulated()?;
        let (node, site) = (&guest.0, Site::install_on(&guest)?);
        let writers = Writers::deploy(scene, Claim::new("data", CLASS), node, json!({}))?;
        writers.expect_progress()?;

        replace_plugin("linstor", node)?;

        let lines = writers.expect_progress()?;
        let resource = site.resources()?[&scene.volume("data")?.name].take();
        let replicas = resource["replicas"].as_object().context("no replicas")?;
        assert_eq!(replicas.values().filter(|replica| replica["diskless"] == false).count(), 3, "{resource}");
        assert_eq!(resource["primaries"], json!([node]));
        let device = text(&replicas[node], "/device");
        for line in lines {
            LAB.shell(node, &format!("grep -rqx {line} $(findmnt --first-only -no TARGET {device})"))?;
        }
        expect_clearing_to_end_nfs(scene, &[node])?;
        assert_eq!(site.resources()?, json!({}));
        Ok(())
    })
}

/// With `kubeletDir`, the plugins mount in their own namespaces. In the other scenario they enter the kubelet's.
#[test]
fn pods_share_a_local_claim_of_another_node_through_restarts_of_both_plugins() -> Result<()> {
    const SERVER: &str = "stock";
    alone(|scene| {
        release::uninstall()?;
        let guest = Guest::join_emulated()?;
        let node = &guest.0;
        let hosts = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node, SERVER]});
        let terms = json!({"nodeSelectorTerms": [{"matchExpressions": [hosts]}]});
        release::install_beside_emulated(json!({
            "kubeletDir": "/var/lib/kubelet",
            "node": {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}},
        }))?;
        // This is the scheduler's mark. Left to itself, it would choose the pods' node.
        let mut claim = Claim::new("data", "stowage-local");
        claim.0["metadata"]["annotations"] = json!({"volume.kubernetes.io/selected-node": SERVER});
        let user = json!({"runAsUser": 1000, "runAsGroup": 1000, "fsGroup": 2000});
        let writers = Writers::deploy(scene, claim, node, user)?;
        writers.expect_progress()?;

        for restarted in [node, SERVER] {
            replace_plugin("local", restarted)?;

            for line in writers.expect_progress()? {
                assert!(scene.volume("data")?.holds(SERVER, &line)?, "{SERVER} lacks {line}");
            }
        }
        expect_clearing_to_end_nfs(scene, &[node, SERVER])
    })
}
