//! Other people's judgement: Hetzner's client on the stand-in, and `csi-sanity` on the driver.

use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use super::cloud::*;
use crate::harness::*;

/// Fewer would mean that the driver stopped advertising something, and the suite skipped it.
const FEWEST_SPECS: usize = 50;

#[test]
fn hetzners_own_client_works_with_the_stand_in() -> Result<()> {
    in_cloud(|cloud| {
        let mut command = Command::new("hcloud-python");
        command.arg(repository("tests/driver/hcloud/official_client.py")).arg(&cloud.url).arg(cloud.disks(FIRST));
        println!("{}", run(command.env("HCLOUD_TOKEN", TOKEN).env("NO_PROXY", "*").env("no_proxy", "*"))?);
        assert!(cloud.count(ATTACH)? > 16);
        Ok(())
    })
}

#[test]
fn a_killed_stand_in_leaves_no_loop_device() -> Result<()> {
    in_cloud(|cloud| {
        cloud.seed(Kind::Block, json!({"name": "data", "server": FIRST}))?;
        cloud.sandbox.expect_loop_devices(1)?;

        cloud.process.signal(Signal::KILL)?;

        cloud.sandbox.expect_loop_devices(0)
    })
}

fn live_test(cloud: &Cloud, arguments: &[&str]) -> Result<String> {
    let on_server = cloud.on(FIRST);
    let mut command = Command::new(&on_server[0]);
    command.args(&on_server[1..]).arg(repository("scripts/test-hcloud-live")).args(arguments);
    command.env_clear().env("PATH", std::env::var("PATH")?).env("TMPDIR", cloud.sandbox.root());
    run(command.envs(cloud.addresses(FIRST)).env("HCLOUD_TOKEN", TOKEN).env("STOWAGE", STOWAGE))
}

test_each_kind!(csi_sanity_passes_and_leaves_other_volumes_alone: Ext4, Block);
fn csi_sanity_passes_and_leaves_other_volumes_alone(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let cloud = Cloud::start(sandbox)?;
    let (_, bystander) = cloud.seed(kind, json!({"name": "bystander"}))?;

    let report = live_test(&cloud, &["--create-billed-volumes", if kind == Kind::Block { "block" } else { "mount" }])?;

    let (before, _) = report.split_once(" Passed | 0 Failed").context(report.clone())?;
    let passed: usize = before.rsplit(' ').next().unwrap_or_default().parse()?;
    println!("{passed} specs passed, with {} requests", cloud.requests()?.len());
    assert!(passed >= FEWEST_SPECS, "{report}");
    assert_eq!(cloud.volumes()?.iter().map(|one| &one["id"]).collect::<Vec<_>>(), [&bystander["id"]]);
    sandbox.expect_loop_devices(0)
}

#[test]
fn the_live_test_does_nothing_without_consent() -> Result<()> {
    in_cloud(|cloud| {
        for arguments in [&[][..], &["mount"], &["--yes"]] {
            let refusal = live_test(cloud, arguments).err().context("it ran")?;
            assert!(refusal.to_string().contains("Hetzner bills"), "{refusal}");
        }
        assert_eq!(cloud.requests()?.len(), 0);
        Ok(())
    })
}
