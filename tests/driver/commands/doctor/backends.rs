//! Credentials and outages, against the stand-ins.

use std::ffi::OsStr;

use serde_json::json;

use super::checkup;
use crate::harness::*;
use crate::hcloud::cloud::{FIRST, TOKEN, in_cloud};
use crate::linstor::cluster::Cluster;

#[test]
fn a_token_that_hetzner_no_longer_accepts_fails_and_is_not_shown() -> Result<()> {
    in_cloud(|cloud| {
        let driver = cloud.driver(FIRST)?;
        let report = checkup(cloud.sandbox, &driver)?;
        report.expect_ok(&["backend.access", "backend.volumes"]);
        report.expect_tools();
        cloud.set(json!({"token": "another"}))?;

        let report = checkup(cloud.sandbox, &driver)?;

        report.expect("backend.access", "failure", &["refuses the token", "HCLOUD_TOKEN"]);
        assert!(!format!("{report:?}").contains(TOKEN));
        Ok(())
    })
}

#[test]
fn linstor_fails_for_a_wrong_password_an_unknown_node_and_an_outage_that_the_probe_overlooks() -> Result<()> {
    const PASSWORD: &str = "sandboxOnlyPasswordThatNoReportMayHold";
    sandbox(|sandbox| {
        let cluster = Cluster::start_with(sandbox, &["--basic", &format!("admin:{PASSWORD}")].map(OsStr::new))?;
        let with =
            |node, password: &str| cluster.settings(node).env("LS_USERNAME", "admin").env("LS_PASSWORD", password);
        let node_alone = |node, password| with(node, password).env("STOWAGE_MODE", "node").start();
        let (driver, wrong) = (with("n1", PASSWORD).start()?, format!("{PASSWORD}!"));
        driver.create_with(crate::linstor::cluster::wish("data", Kind::Block))?;
        let report = checkup(sandbox, &driver)?;
        report.expect_ok(&["backend.access", "backend.volumes"]);
        if !std::path::Path::new("/proc/drbd").exists() {
            report.expect("kernel.drbd", "warning", &["modprobe drbd"]);
        }

        let report = checkup(sandbox, &*node_alone("n2", &wrong)?)?;
        report.expect("backend.access", "failure", &["refuses the credentials", "LS_PASSWORD"]);
        assert!(!format!("{report:?}").contains(PASSWORD));

        checkup(sandbox, &*node_alone("n9", PASSWORD)?)?.expect("backend.access", "failure", &["no node", "--node-id"]);

        ["n2", "n3"].into_iter().try_for_each(|node| cluster.node(node, "down"))?;
        cluster.node("n1", "satellite-down")?;
        checkup(sandbox, &driver)?.expect("backend.volumes", "warning", &["volume data", "--faulty"]);

        drop(cluster);
        driver.probe()?;
        checkup(sandbox, &driver)?.expect("backend.access", "failure", &["no LINSTOR controller", "LS_CONTROLLERS"]);
        Ok(())
    })
}
