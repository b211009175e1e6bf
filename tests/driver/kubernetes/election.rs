//! Only one controller works at a time, and one that cannot work says why.

use std::fs;

use serde_json::{Value, json};

use super::fleet::*;
use crate::harness::*;
use crate::monitoring::scrape::{Port, watched};

const LEASE: &str = "lease/local-stowage-csi";

fn wait_for_log(controller: &Driver, words: &str) -> Result<()> {
    wait_until(&format!("{} logs {words:?}", controller.node_id()), || Ok(controller.log()?.contains(words)))
}

fn wait_for_readiness(port: &Port, status: u16, words: &str) -> Result<()> {
    let mut last = Default::default();
    let waited = wait_until(&format!("/readyz says {words:?}"), || {
        last = port.get("/readyz")?;
        Ok(last.0 == status && last.1.contains(words))
    });
    waited.with_context(|| format!("last saw {last:?}"))
}

fn has_provisioned(controller: &Driver) -> Result<bool> {
    Ok(controller.log()?.contains("provisioned"))
}

#[test]
fn a_standby_waits_and_takes_over_from_a_leader_that_shuts_down() -> Result<()> {
    sandbox(|sandbox| {
        let mut fleet = Fleet::start(sandbox)?;
        wait_for_log(&fleet.controller, "became the leader")?;
        let mut standby = fleet.another_controller(sandbox, "standby")?.start()?;
        fleet.add_class("plain", json!({}))?;
        fleet.add_claim("first", "plain", json!({}))?;
        fleet.bound("first")?;
        assert!(!has_provisioned(&standby)?);

        assert!(fleet.controller.terminate()?.success());
        fleet.add_claim("second", "plain", json!({}))?;
        fleet.bound("second")?;
        assert!(has_provisioned(&standby)?);

        assert!(standby.terminate()?.success());
        assert!(fleet.api.get(LEASE)?["spec"]["holderIdentity"].is_null());

        let stranger = sandbox.path("stranger.crt");
        let key = sandbox.path("stranger.key");
        cmd!(
            "openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=x", "-keyout", key, "-out",
            stranger
        )?;
        let faults = [
            ("/clusters/0/cluster/certificate-authority", json!(stranger), "invalid peer certificate"),
            ("/clusters/0/cluster/server", json!(format!("https://{}", sandbox.free_address())), "Connection refused"),
            ("/users/0/user/token", json!("expired"), "Unauthorized; check the token"),
        ];
        for (field, value, words) in faults {
            let mut config: Value = serde_json::from_slice(&fs::read(fleet.api.kubeconfig())?)?;
            *config.pointer_mut(field).context("no such field")? = value;
            fs::write(sandbox.path("faulty"), config.to_string())?;
            let (mut faulty, port) = watched(sandbox, standby.settings().env("KUBECONFIG", sandbox.path("faulty")))?;
            assert_eq!(port.get("/readyz")?.0, 503);
            wait_for_readiness(&port, 503, words)?;
            wait_for_log(&faulty, words)?;
            faulty.terminate()?;
        }

        let permission = fleet.forbid("clusterrole/stowage-controller", "storageclasses", "list")?;
        let (_controller, port) = watched(sandbox, standby.settings())?;
        wait_for_readiness(&port, 503, "cannot list resource \"storageclasses\"")?;
        fleet.api.patch("clusterrole/stowage-controller", permission)?;
        wait_for_readiness(&port, 200, "ok")
    })
}

#[test]
fn a_leader_that_cannot_renew_stops_and_no_clock_decides_when_it_leads_again() -> Result<()> {
    sandbox(|sandbox| {
        let fleet = Fleet::start(sandbox)?;
        wait_for_log(&fleet.controller, "became the leader")?;
        let permission = fleet.forbid("role/stowage-controller", "leases", "update")?;
        wait_for_log(&fleet.controller, "no longer the leader")?;
        fleet.add_class("plain", json!({}))?;
        fleet.add_claim("data", "plain", json!({}))?;

        let renew_as_rival = |time: String| {
            let spec = json!({ "holderIdentity": "rival", "leaseDurationSeconds": 8, "renewTime": time });
            fleet.api.patch(LEASE, json!({ "spec": spec }))
        };
        // A rival whose clock is decades behind keeps the lease for as long as it renews it.
        renew_as_rival("1999-01-01T00:00:00.000000Z".into())?;
        fleet.api.patch("role/stowage-controller", permission)?;
        for second in 10..20 {
            renew_as_rival(format!("1999-01-01T00:00:{second}.000000Z"))?;
            std::thread::sleep(std::time::Duration::from_secs(1));
        }
        assert_eq!(fleet.controller.log()?.matches("became the leader").count(), 1);
        assert_eq!(fleet.volume_counts()?, [0, 0]);

        // One whose clock is far ahead loses it once it stops.
        renew_as_rival("2999-01-01T00:00:00.000000Z".into())?;
        fleet.bound("data").map(drop)
    })
}
