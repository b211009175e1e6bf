//! Runs the upstream conformance suite, `csi-sanity`.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{Driver, Kind, MIB, run};

/// Fewer would mean that the driver stopped advertising something, and the suite skipped it.
const FEWEST_SPECS: usize = 60;

/// The two may be one driver. Fails if the suite does, or leaves a volume behind.
pub fn csi_sanity(controller: &Driver, node: &Driver, kind: Kind) -> Result<()> {
    let lines: Vec<_> = kind.parameters().iter().map(|(name, value)| format!("{name}: {value:?}")).collect();
    csi_sanity_with(controller, node, kind, &lines.join("\n"))
}

/// `class` is the volumes' parameters, as YAML.
pub fn csi_sanity_with(controller: &Driver, node: &Driver, kind: Kind, class: &str) -> Result<()> {
    run_suite("csi-sanity", controller, node, kind, class)
}

/// With a multi-node capability in every request.
pub fn csi_sanity_for_many_nodes(controller: &Driver, node: &Driver) -> Result<()> {
    run_suite("csi-sanity-many-nodes", controller, node, Kind::Ext4, "")
}

fn run_suite(program: &str, controller: &Driver, node: &Driver, kind: Kind, class: &str) -> Result<()> {
    let parameters = node.kubelet().join("parameters.yaml");
    fs::write(&parameters, class)?;
    let flags = [
        ("controllerendpoint", format!("unix://{}", controller.socket().display())),
        ("endpoint", format!("unix://{}", node.socket().display())),
        ("mountdir", node.kubelet().join("target").display().to_string()),
        ("stagingdir", node.kubelet().join("staging").display().to_string()),
        ("testvolumeparameters", parameters.display().to_string()),
        ("testvolumeaccesstype", if kind.has_files() { "mount" } else { "block" }.into()),
        ("testvolumesize", (32 * MIB).to_string()),
        ("testvolumeexpandsize", (64 * MIB).to_string()),
    ];
    let flags = flags.map(|(name, value)| format!("--csi.{name}={value}"));
    let report = run(Command::new(program).args(["--ginkgo.no-color", "--ginkgo.seed=1"]).args(flags))?;

    let summary = report.lines().find_map(|line| line.strip_prefix("SUCCESS! -- ")).context(report.clone())?;
    println!("{summary}");
    let passed: usize = summary.split_once(" Passed | 0 Failed").context(report.clone())?.0.parse()?;
    ensure!(passed >= FEWEST_SPECS, "too many were skipped: {summary}");
    ensure!(controller.list()?.is_empty(), "volumes are left");
    Ok(())
}
