//! The upstream conformance suite, `csi-sanity`, against each kind of volume.

use std::fs;

use crate::harness::*;

/// Fewer would mean that the driver stopped advertising something, and the suite skipped it.
const FEWEST_SPECS: usize = 60;

test_each_kind!(csi_sanity_passes: Directory, Ext4, Block);
fn csi_sanity_passes(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let parameters = sandbox.path("parameters.yaml");
    fs::write(&parameters, if kind == Kind::Directory { "type: directory" } else { "type: image" })?;

    let report = cmd!(
        "csi-sanity",
        "--ginkgo.no-color",
        "--ginkgo.seed=1",
        format!("--csi.endpoint=unix://{}", driver.socket().display()),
        format!("--csi.mountdir={}", driver.kubelet().join("target").display()),
        format!("--csi.stagingdir={}", driver.kubelet().join("staging").display()),
        format!("--csi.testvolumeparameters={}", parameters.display()),
        format!("--csi.testvolumeaccesstype={}", if kind == Kind::Block { "block" } else { "mount" }),
        format!("--csi.testvolumesize={}", 32 * MIB),
        format!("--csi.testvolumeexpandsize={}", 64 * MIB),
    )?;

    let summary = report.lines().find_map(|line| line.strip_prefix("SUCCESS! -- ")).context(report.clone())?;
    println!("{summary}");
    let passed: usize = summary.split_once(" Passed | 0 Failed").context(report.clone())?.0.parse()?;
    assert!(passed >= FEWEST_SPECS, "{summary}");
    assert_eq!(driver.list()?, [""; 0]);
    driver.expect_nothing_attached(sandbox)
}
