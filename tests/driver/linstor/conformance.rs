//! Other people's judgement: LINBIT's client on the stand-in, and `csi-sanity` on the driver.

use std::process::Command;

use super::cluster::*;
use crate::harness::*;

#[test]
fn linbits_own_client_works_with_the_stand_in() -> Result<()> {
    in_cluster(|cluster| {
        let mut command = Command::new("linstor-python");
        println!("{}", run(command.arg(repository("tests/driver/linstor/official_client.py")).arg(&cluster.url))?);
        assert!(cluster.changes()?.len() > 25);
        cluster.expect_empty()
    })
}

test_each_kind!(csi_sanity_passes: Ext4, Block);
fn csi_sanity_passes(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let cluster = Cluster::start(sandbox)?;
    let driver = cluster.driver("n1")?;

    csi_sanity_with(&driver, &driver, kind, "{autoPlace: '2', storagePool: pool_k8s}")?;

    cluster.expect_empty()
}
