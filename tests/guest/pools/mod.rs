//! LVM pools, quotas and the encryption of a pool's volumes.

mod encrypted;
mod kills;
mod quotas;
mod thin;

use std::process::Command;

use crate::harness::proto::{CreateSnapshotRequest, Snapshot};
use crate::harness::*;

fn stowage(driver: &Driver, words: &[&str]) -> Result<String> {
    run(Command::new(STOWAGE).args(words).env("STOWAGE_ENDPOINT", driver.socket()))
}

/// The status that doctor gives a check.
fn doctor_says(driver: &Driver, id: &str) -> Result<String> {
    let mut doctor = Command::new(STOWAGE);
    let output = doctor.args(["doctor", "--output=json"]).env("STOWAGE_ENDPOINT", driver.socket()).output()?;
    let report: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let finding = report["items"].as_array().into_iter().flatten().find(|finding| finding["id"] == id);
    Ok(finding.and_then(|it| it["status"].as_str()).with_context(|| format!("no {id} in {report}"))?.into())
}

fn back_up(driver: &Driver, volume: &Volume) -> Result<Snapshot> {
    let parameters = [("backup".into(), "true".into())].into();
    let request = CreateSnapshotRequest { parameters, ..snapshot_request("backup", volume) };
    driver.call(request)?.snapshot.context("no backup")
}

/// Mounts it, reads its payload, and unmounts it.
fn expect_holds(driver: &Driver, volume: &Volume, payload: &str) -> Result<()> {
    expect_payload(&driver.mount(volume)?, payload)?;
    Ok(driver.unmount(volume)?)
}
