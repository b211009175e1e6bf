//! A bad token is reported plainly, and no token is ever shown.

use std::fs;

use serde_json::json;

use super::cloud::*;
use crate::harness::*;

#[test]
fn a_wrong_token_is_named_at_the_start_by_the_probe_and_by_each_call() -> Result<()> {
    in_cloud(|cloud| {
        cloud.set(json!({"token": "another"}))?;
        let driver = cloud.driver(FIRST)?;

        assert!(driver.log()?.contains("refuses the token"));
        driver.probe().assert_fails(Code::FailedPrecondition, "HCLOUD_TOKEN");
        driver.provision("data").assert_fails(Code::FailedPrecondition, "refuses the token");
        driver.delete(&Volume::with_id("7", Kind::Ext4)).assert_fails(Code::FailedPrecondition, "refuses the token");
        assert_eq!((cloud.count(CREATE)?, cloud.count(GET)?), (1, 1));
        Ok(())
    })
}

#[test]
fn a_read_only_token_is_told_apart() -> Result<()> {
    in_cloud(|cloud| {
        cloud.set(json!({"read_only": true}))?;
        cloud.driver(FIRST)?.provision("data").assert_fails(Code::FailedPrecondition, "Read & Write");
        Ok(())
    })
}

#[test]
fn a_token_file_may_be_untidy_and_may_be_replaced() -> Result<()> {
    in_cloud(|cloud| {
        let file = cloud.sandbox.path("token");
        fs::write(&file, format!("\u{feff}{TOKEN}\r\n"))?;
        let driver = cloud.settings(FIRST)?.env("HCLOUD_TOKEN", "").env("HCLOUD_TOKEN_FILE", &file).start()?;
        driver.provision("before")?;

        cloud.set(json!({"token": "rotated"}))?;
        driver.provision("between").assert_fails(Code::FailedPrecondition, "refuses the token");
        fs::write(&file, "rotated\n")?;

        driver.provision("after")?;
        driver.probe()?;
        Ok(())
    })
}

#[test]
fn probes_spend_next_to_no_requests_and_pass_through_an_outage() -> Result<()> {
    in_cloud(|cloud| {
        cloud.inject("GET /volumes", json!({"status": 503, "times": -1}))?;
        let driver = cloud.driver(FIRST)?;

        (0..30).try_for_each(|_| driver.probe().map(drop))?;

        assert!(cloud.requests()?.len() < 5, "{:?}", cloud.counts());
        Ok(())
    })
}

#[test]
fn no_log_or_error_holds_the_token_at_any_level() -> Result<()> {
    in_cloud(|cloud| {
        let verbosities = [("LOG_LEVEL", "info"), ("HCLOUD_DEBUG", "1"), ("STOWAGE_LOG_LEVEL", "trace")];
        for (name, value) in verbosities {
            let driver = cloud.settings(FIRST)?.env(name, value).env("RUST_LOG", "trace").start()?;
            let volume = driver.provision(name)?;
            driver.bring_up(&volume)?;
            driver.take_down(&volume)?;

            let mut shown = String::new();
            for (status, code) in [(401, "unauthorized"), (422, "invalid_input")] {
                cloud.inject(GET, json!({"status": status, "code": code, "message": format!("got {TOKEN}")}))?;
                shown += driver.get(&volume).err().context("the call succeeded")?.message();
            }
            cloud.inject(ATTACH, json!({"action_error": "action_failed", "message": format!("got {TOKEN}")}))?;
            shown += driver.attach(&volume, FIRST).err().context("the attach succeeded")?.message();
            cloud.inject(GET, json!({"status": 502, "message": TOKEN}))?;
            driver.delete(&volume)?;

            shown += &driver.log()?;
            assert_eq!(shown.contains("asked the Hetzner API"), value != "info");
            assert!(shown.contains("got [token]") && !shown.contains(&TOKEN[..12]), "{shown}");
        }

        let (status, output) = cloud.settings(SECOND)?.env("HCLOUD_TOKEN", format!("Bearer {TOKEN}")).run_to_exit()?;
        assert!(!status.success() && output.contains("has a space") && !output.contains(TOKEN), "{output}");
        Ok(())
    })
}

#[test]
fn a_token_of_another_project_does_not_make_a_volume_count_as_gone() -> Result<()> {
    in_cloud(|cloud| {
        // The stand-in is the other project. It has neither this volume, nor the servers 98 and 99.
        let volume = Volume::with_id("7", Kind::Ext4);
        let controller = |server| ready(cloud.settings(server)?.env("STOWAGE_MODE", "controller"));
        let expect_refusals = |driver: &Driver, cause| {
            driver.delete(&volume).assert_fails(Code::FailedPrecondition, cause);
            driver.detach(&volume, 98).assert_fails(Code::FailedPrecondition, cause);
            driver.get(&volume).assert_fails(Code::FailedPrecondition, "another project");
        };
        let stranger = ready(cloud.settings(SECOND)?.env("STOWAGE_MODE", "controller").env("HCLOUD_SERVER_ID", "99"))?;
        expect_refusals(&stranger, "does not have server 99");
        stranger.detach(&volume, FIRST)?;

        let at_home = controller(FIRST)?;
        at_home.delete(&volume)?;
        at_home.detach(&volume, 98)?;
        cloud.inject("GET /servers/{id}", json!({"status": 404, "code": "not_found"}))?;
        at_home.delete(&volume).assert_fails(Code::FailedPrecondition, "does not have server 41");

        cloud.inject("GET /metadata/.*", json!({"status": 404, "times": -1}))?;
        let outside = controller(FAR)?;
        outside.delete(&volume)?;
        [FIRST, SECOND, FAR].into_iter().try_for_each(|server| cloud.destroy(server))?;
        outside.delete(&volume).assert_fails(Code::FailedPrecondition, "has no server");
        Ok(())
    })
}
