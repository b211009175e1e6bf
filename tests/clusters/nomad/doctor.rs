//! `stowage doctor`, through `nomad alloc exec` and from a client itself.

use super::harness::*;

/// The hosts have no stowage of their own, so this borrows that of a plugin.
const DOCTOR_ON_HOST: &str = "/proc/$(pgrep --oldest --exact stowage)/exe doctor --output json";

fn expect_healthy(report: &str) -> Result<()> {
    let report: Value = serde_json::from_str(report)?;
    let findings = report["items"].as_array().context("no findings")?;
    for check in ["driver.answers", "pool.mounted", "pool.lasts", "mounts.propagation", "peers.answer", "nomad.volumes"]
    {
        ensure!(findings.iter().any(|one| one["id"] == check && one["status"] == "ok"), "{check}: {report:#}");
    }
    Ok(())
}

#[test]
fn doctor_passes_a_client_that_has_a_volume_in_use() -> Result<()> {
    alone(|scene| {
        let client = Job::using(&scene.volume("data").of_kind("ext4").create()?).start()?.client;

        expect_healthy(&shell(&format!("{} doctor --output json", plugins::exec("stowage-local", &client)?))?)?;
        expect_healthy(&LAB.shell(&client, DOCTOR_ON_HOST)?)
    })
}
