//! `stowage doctor`, through `kubectl exec` and from the nodes themselves.

use super::harness::*;

/// The hosts have no stowage of their own, so this borrows that of a plugin.
const DOCTOR_ON_HOST: &str = "/proc/$(pgrep --oldest --exact stowage)/exe doctor --output json";

/// What `doctor --output json` printed. The lab's error carries that too, when it exits with 1.
fn findings(outcome: Result<String>) -> Result<Vec<Value>> {
    let printed = outcome.unwrap_or_else(|error| error.to_string());
    let json = &printed[printed.find("{\n").with_context(|| format!("no report: {printed}"))?..];
    let mut report = serde_json::Deserializer::from_str(json).into_iter::<Value>().next().context("no report")??;
    Ok(serde_json::from_value(report["items"].take())?)
}

fn through_exec(object: &str) -> Result<Vec<Value>> {
    findings(kubectl(&format!("exec --namespace stowage {object} -- stowage doctor --output json")))
}

fn from_host(node: &str) -> Result<Vec<Value>> {
    findings(LAB.shell(node, DOCTOR_ON_HOST))
}

fn with_status<'a>(findings: &'a [Value], status: &str) -> Vec<&'a str> {
    findings.iter().filter(|one| one["status"] == status).map(|one| text(one, "/id")).collect()
}

fn expect_healthy(findings: &[Value], checks: &[&str]) -> Result<()> {
    let passed = with_status(findings, "ok");
    let is_well = with_status(findings, "failure").is_empty() && checks.iter().all(|check| passed.contains(check));
    ensure!(is_well, "{findings:#?}");
    Ok(())
}

#[test]
fn doctor_passes_each_node_and_then_names_a_pod_whose_mount_was_taken_away() -> Result<()> {
    alone(|scene| {
        release::install(release::usual_values())?;
        expect_healthy(&through_exec("deployment/stowage-controller")?, &["peers.answer"])?;
        for node in NODES {
            scene.start_with_claim(node, "stowage-local", node)?;
            let plugin = text(&release::plugin_on(node)?, "/metadata/name").to_owned();
            let both_ways = || Result::<_>::Ok([through_exec(&plugin)?, from_host(node)?]);
            for findings in both_ways()? {
                let checks = ["kubelet.registration", "mounts.propagation", "pool.mounted", "pods.mounts"];
                expect_healthy(&findings, &checks)?;
            }

            let volume = scene.volume(node)?.name;
            LAB.shell(node, &format!("umount $(findmnt -rno TARGET | grep -F /{volume}/mount)"))?;

            for findings in both_ways()? {
                ensure!(with_status(&findings, "failure") == ["pods.mounts"], "{findings:#?}");
                let failure = findings.iter().find(|one| one["status"] == "failure").context("no failure")?;
                let names = [&format!("pod {}/{node} runs", scene.namespace), &volume, "local.stowage.csi"];
                ensure!(names.iter().all(|name| text(failure, "/message").contains(name)), "{failure:#}");
            }
        }
        Ok(())
    })
}
