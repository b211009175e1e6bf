//! The ways to install stowage.

use std::io::Write;

use super::harness::*;
use crate::examples::{Place, script};

/// A pod on each of `nodes` writes, and its bytes are in that node's pool and in no other.
fn expect_writes_to_reach_the_pool(scene: &Scene, nodes: &[&str]) -> Result<()> {
    for &node in nodes {
        scene.start_with_claim(node, "stowage-local", node)?;
        let (note, volume) = (scene.write_note(node)?, scene.volume(node)?);
        for other in NODES {
            ensure!(volume.holds(other, &note)? == (other == node), "written on {node}, and looked for on {other}");
        }
    }
    Ok(())
}

/// The figure means something only for a release build, which is what `STOWAGE_IMAGE` is for.
fn report_memory() -> Result<()> {
    if std::env::var_os("STOWAGE_IMAGE").is_some() {
        for pod in list("pods --namespace stowage")? {
            let node = text(&pod, "/spec/nodeName");
            let mode = if text(&pod, "/metadata/name").contains("controller") { "controller" } else { "node" };
            let script = format!("grep -E '^(VmRSS|RssAnon)' /proc/$(pgrep -of -- '--mode[=]{mode}')/status");
            let status = Vec::from_iter(LAB.shell(node, &script)?.split_whitespace()).join(" ");
            // Not `println!`, which the test runner would hide.
            writeln!(std::io::stdout(), "{mode} pod on {node}: {status}")?;
        }
    }
    Ok(())
}

#[test]
fn the_chart_with_no_values_serves_every_distribution_and_leaves_nothing() -> Result<()> {
    alone(|scene| {
        release::uninstall()?;
        release::install(json!({}))?;

        expect_writes_to_reach_the_pool(scene, &NODES)?;
        report_memory()?;
        scene.clear()?;

        for node in NODES {
            let pod = release::plugin_on(node)?;
            assert_eq!(pod["spec"]["containers"].as_array().map(Vec::len), Some(1));
            assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 0);
        }
        Ok(())
    })
}

#[test]
fn the_manifests_serve_every_distribution() -> Result<()> {
    alone(|scene| {
        release::uninstall()?;
        LAB.call(&["run", "sh", "-ec", &script("kubernetes.md#without-helm", Place::Kubernetes)?])?;

        let outcome = release::await_ready()
            .and_then(|()| expect_writes_to_reach_the_pool(scene, &NODES))
            .and_then(|()| scene.clear());

        // Helm would refuse to take these objects over.
        kubectl("delete --kustomize deploy/kubernetes --ignore-not-found --timeout 3m")?;
        outcome
    })
}

fn on_k0s_with(kubelet_dir: &str) -> Value {
    json!({"kubeletDir": kubelet_dir, "local": {"nodeSelector": {"kubernetes.io/hostname": "k0s"}}})
}

#[test]
fn the_right_kubelet_dir_needs_no_host_pid() -> Result<()> {
    alone(|scene| {
        release::install(on_k0s_with("/var/lib/k0s/kubelet"))?;
        assert_eq!(release::plugin_on("k0s")?["spec"]["hostPID"], Value::Null);

        expect_writes_to_reach_the_pool(scene, &["k0s"])?;

        let volume = scene.volume("k0s")?;
        let before = volume.mounts_on("k0s")?;
        release::restart_plugin_on("k0s")?;
        assert_eq!(volume.mounts_on("k0s")?, before);
        Ok(())
    })
}

#[test]
fn a_wrong_kubelet_dir_stops_the_plugin_and_names_the_cause() -> Result<()> {
    alone(|_| {
        // As another driver would have left it.
        LAB.shell("k0s", "mkdir -p /var/lib/kubelet/pods /var/lib/kubelet/plugins_registry")?;

        release::submit(&on_k0s_with("/var/lib/kubelet"))?;

        // It is in the pod's status, so `kubectl describe` shows it.
        await_text("is not this node's kubelet directory", || Ok(release::plugin_on("k0s")?["status"].to_string()))?;
        assert_eq!(release::plugin_on("k0s")?["status"]["containerStatuses"][0]["ready"], false);
        Ok(())
    })
}
