//! Only one controller works at a time.

use serde_json::json;

use super::fleet::*;
use crate::harness::*;

const LEASE: &str = "lease/local-stowage-csi";

fn wait_for_log(controller: &Driver, words: &str) -> Result<()> {
    wait_until(&format!("{} logs {words:?}", controller.node_id()), || Ok(controller.log()?.contains(words)))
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
        Ok(())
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
