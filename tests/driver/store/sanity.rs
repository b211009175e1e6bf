//! The upstream conformance suite, `csi-sanity`, against each kind of volume.

use crate::harness::*;

test_each_store!(csi_sanity_passes);
fn csi_sanity_passes(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    csi_sanity(&driver, &driver, kind)?;
    driver.expect_nothing_attached(sandbox)
}

#[test]
fn csi_sanity_passes_with_no_parameters() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        csi_sanity_with(&driver, &driver, Kind::Reserved, "{}")?;
        driver.expect_nothing_attached(sandbox)
    })
}
