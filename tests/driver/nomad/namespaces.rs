//! One name, or one external id, in two namespaces.

use std::process::Command;

use axum::http::StatusCode;
use serde_json::Value;

use super::plugin::{Backend, Job, Plugin, with_plugin};
use crate::commands::Outcome;
use crate::commands::status::Status;
use crate::harness::*;
use crate::hcloud::cloud::{FIRST, in_cloud};

macro_rules! test_each_backend {
    ($name:ident, $job:expr) => {
        #[allow(non_snake_case)]
        mod $name {
            use super::*;
            test_each_backend!($name, $job, Local, Shared, Hcloud, Linstor);
        }
    };
    ($name:ident, $job:expr, $($backend:ident),+) => {$(
        #[test]
        fn $backend() -> Result<()> {
            with_plugin(Backend::$backend, $job, super::$name)
        }
    )+};
}

fn stowage(plugin: &Plugin, line: &str) -> Command {
    let mut command = Command::new(STOWAGE);
    command.args(line.split(' ')).env_clear().env("STOWAGE_ENDPOINT", plugin.driver.socket());
    command
}

fn doctors_finding(plugin: &Plugin) -> Result<Value> {
    let report: Value = serde_json::from_slice(&stowage(plugin, "doctor --output json").output()?.stdout)?;
    let mut findings = report["items"].as_array().into_iter().flatten();
    findings.find(|one| one["id"] == "nomad.volumes").cloned().with_context(|| format!("no finding in {report}"))
}

fn expect_refused_mount(plugin: &Plugin, namespace: &str, volume: &Volume) -> Result<()> {
    plugin.mount(namespace, volume).assert_fails(Code::FailedPrecondition, "belongs to another namespace");
    assert!(plugin.driver.mounts()?.is_empty(), "the refused call left a mount");
    Ok(plugin.unmount(namespace, volume)?)
}

test_each_backend!(with_the_policy_a_second_namespace_neither_gets_nor_deletes_a_volume, Job::WithPolicy);
fn with_the_policy_a_second_namespace_neither_gets_nor_deletes_a_volume(plugin: &mut Plugin) -> Result<()> {
    let volume = plugin.create("shop", "data")?;
    plugin.create("blog", "data").assert_fails(Code::FailedPrecondition, r#""data" in namespace "shop""#);

    // The older registration wins, though the other is listed first and mounts first.
    plugin.register("blog", "other", &volume)?;
    expect_refused_mount(plugin, "blog", &volume)?;
    write_payload(&plugin.mount("shop", &volume)?, "orders")?;
    plugin.unmount("shop", &volume)?;
    plugin.driver.delete(&volume).assert_fails(Code::FailedPrecondition, "registered more than once");
    plugin.expect_orders("shop", &volume)?;

    plugin.api.deregister("shop");
    plugin.expect_orders("blog", &volume)?;
    plugin.register("shop", "data", &volume)?;
    expect_refused_mount(plugin, "shop", &volume)?;

    plugin.api.deregister("shop");
    plugin.driver.delete(&volume)?;
    assert!(plugin.driver.list()?.is_empty());
    Ok(())
}

test_each_backend!(without_an_identity_a_second_namespace_does_not_get_a_volume, Job::WithoutIdentity);
fn without_an_identity_a_second_namespace_does_not_get_a_volume(plugin: &mut Plugin) -> Result<()> {
    let volume = plugin.used_volume()?;
    plugin.driver.restart()?;

    plugin.create("blog", "data").assert_fails(Code::FailedPrecondition, &format!("external id {}", volume.id));
    // As after `nomad volume register`. A namespace may be named like Nomad's own folder.
    expect_refused_mount(plugin, "staging", &volume)?;

    plugin.expect_orders("shop", &volume)?;
    let other = plugin.create("blog", "blog-data")?;
    plugin.mount("blog", &other)?;
    plugin.unmount("blog", &other)?;
    plugin.driver.delete(&other)?;
    assert_eq!(plugin.driver.list()?, [volume.id]);
    Ok(())
}

test_each_backend!(commands_take_a_nomad_id_and_spare_what_is_registered, Job::WithPolicy);
fn commands_take_a_nomad_id_and_spare_what_is_registered(plugin: &mut Plugin) -> Result<()> {
    let volume = plugin.create("shop", "orders")?;
    plugin.api.servers().volumes[0]["CurrentWriters"] = 1.into();

    assert_eq!(stowage(plugin, "volume show data").json()?["id"], volume.id);
    stowage(plugin, "volume delete shop/data --yes").assert_exits(4, "`nomad volume delete -namespace shop data`");
    let status = Status::of(&plugin.driver)?;
    assert_eq!((status.ids().len(), &status.volume("shop/data")["users"][0]), (0, &"an allocation".into()));

    plugin.api.deregister("shop");
    Status::of(&plugin.driver)?.expect("volume.unreferenced", &["volume orders"]);
    stowage(plugin, "volume delete orders --yes").text()?;
    plugin.register("shop", "orders", &volume)?;
    Status::of(&plugin.driver)?.expect("volume.missing", &["Nomad volume shop/data has no data"]);
    Ok(())
}

#[test]
fn without_the_policy_a_volume_that_two_have_asked_for_is_deleted_only_by_hand() -> Result<()> {
    with_plugin(Backend::Local, Job::WithoutPolicy, |plugin| {
        let volume = plugin.used_volume()?;
        expect_refused_mount(plugin, "blog", &volume)?;

        plugin.driver.delete(&volume).assert_fails(Code::FailedPrecondition, "two namespaces have asked");

        plugin.expect_orders("shop", &volume)?;
        stowage(plugin, "volume delete data --yes").assert_exits(4, "cannot see Nomad's volumes");
        run(&mut stowage(plugin, "volume delete data --yes --force"))?;
        // The mark went with the volume.
        plugin.mount("blog", &plugin.create("blog", "data")?)?;
        Ok(())
    })
}

#[test]
fn a_mounted_volume_with_no_mark_belongs_to_the_namespace_that_has_it_mounted() -> Result<()> {
    with_plugin(Backend::Local, Job::WithoutIdentity, |plugin| {
        let volume = plugin.create("shop", "data")?;
        write_payload(&plugin.mount("shop", &volume)?, "orders")?;
        std::fs::remove_dir_all(plugin.driver.volume_folder(&volume).join("nomad-namespace"))?;

        plugin.mount("blog", &volume).assert_fails(Code::FailedPrecondition, "belongs to another namespace");

        plugin.unmount("shop", &volume)?;
        plugin.expect_orders("shop", &volume)
    })
}

#[test]
fn an_export_of_a_disk_leaves_its_mark_out() -> Result<()> {
    with_plugin(Backend::Linstor, Job::WithoutIdentity, |plugin| {
        plugin.used_volume()?;

        let archive = run(&mut stowage(plugin, "volume export data --format files"))?;

        assert!(archive.contains("orders") && !archive.contains("nomad-namespace"));
        Ok(())
    })
}

#[test]
fn a_name_that_is_kept_as_a_digest_is_not_given_twice() -> Result<()> {
    with_plugin(Backend::Linstor, Job::WithoutPolicy, |plugin| {
        plugin.create("shop", "data[0]")?;
        plugin.create("blog", "data[0]").assert_fails(Code::FailedPrecondition, "exists already");
        Ok(())
    })
}

#[test]
fn a_deregistered_volume_is_not_had_by_its_name() -> Result<()> {
    with_plugin(Backend::Local, Job::WithPolicy, |plugin| {
        let volume = plugin.used_volume()?;
        plugin.api.deregister("shop");

        plugin.create("blog", "data").assert_fails(Code::FailedPrecondition, "nomad volume register");

        plugin.register("shop", "data", &volume)?;
        plugin.expect_orders("shop", &volume)
    })
}

fn a_clone_belongs_to_the_namespace_that_made_it(plugin: &mut Plugin) -> Result<()> {
    let volume = plugin.used_volume()?;
    let clone = plugin.driver.create_with(plugin.request("clone").cloning(&volume))?;

    plugin.expect_orders("blog", &clone)?;
    expect_refused_mount(plugin, "shop", &clone)
}

#[test]
fn a_clone_in_a_pool_is_not_marked() -> Result<()> {
    with_plugin(Backend::Local, Job::WithoutIdentity, a_clone_belongs_to_the_namespace_that_made_it)
}

#[test]
fn the_mark_of_a_disk_says_nothing_in_its_clone() -> Result<()> {
    with_plugin(Backend::Linstor, Job::WithoutIdentity, a_clone_belongs_to_the_namespace_that_made_it)
}

#[test]
fn a_create_that_got_no_answer_can_be_repeated_once_even_after_a_kill() -> Result<()> {
    in_cloud(|cloud| {
        let mut plugin = Plugin::start(cloud.sandbox, cloud.settings(FIRST)?, Backend::Hcloud, Job::WithoutIdentity)?;
        cloud.set(serde_json::json!({ "action_seconds": 600 }))?;
        let unanswered = plugin.driver.spawn(plugin.request("data").request);
        wait_until("the volume exists", || Ok(cloud.volumes()?.len() == 1))?;
        assert!(!unanswered.is_finished());
        plugin.driver.restart()?;
        cloud.finish_actions()?;

        let volume = plugin.create("shop", "data")?;

        assert_eq!(plugin.driver.list()?, [volume.id]);
        plugin.create("blog", "data").assert_fails(Code::FailedPrecondition, "exists already");
        Ok(())
    })
}

#[test]
fn a_disk_stays_attached_while_its_other_registration_uses_it() -> Result<()> {
    in_cloud(|cloud| {
        let plugin = Plugin::start(cloud.sandbox, cloud.settings(FIRST)?, Backend::Hcloud, Job::WithPolicy)?;
        let volume = plugin.create("shop", "data")?;
        plugin.register("blog", "data", &volume)?;
        plugin.api.servers().volumes.iter_mut().for_each(|one| one["CurrentWriters"] = 1.into());
        let target = plugin.mount("shop", &volume)?;
        write_payload(&target, "orders")?;

        plugin.mount("blog", &volume).assert_fails(Code::FailedPrecondition, "another namespace");
        plugin.unmount("blog", &volume)?;

        assert_eq!(cloud.holder(&volume)?, Some(FIRST));
        expect_payload(&target, "orders")?;
        plugin.api.deregister("blog");
        plugin.unmount("shop", &volume)?;
        assert_eq!(cloud.holder(&volume)?, None);
        Ok(())
    })
}

#[test]
fn while_nomads_servers_are_down_nothing_is_made_or_deleted_and_the_owner_mounts() -> Result<()> {
    with_plugin(Backend::Local, Job::WithPolicy, |plugin| {
        let volume = plugin.used_volume()?;
        plugin.api.servers().failure = Some(StatusCode::INTERNAL_SERVER_ERROR);

        plugin.create("blog", "new").assert_fails(Code::Unavailable, "Nomad's list of volumes");
        plugin.driver.delete(&volume).assert_fails(Code::Unavailable, "Nomad's list of volumes");

        expect_refused_mount(plugin, "blog", &volume)?;
        plugin.expect_orders("shop", &volume)
    })
}

#[test]
fn another_plugins_volumes_do_not_count() -> Result<()> {
    with_plugin(Backend::Local, Job::WithPolicy, |plugin| {
        plugin.api.register("shared.stowage.csi", "blog", "data", &Volume::with_id("any", Kind::Directory));
        plugin.used_volume().map(drop)
    })
}

#[test]
fn doctor_names_a_missing_policy_and_volumes_that_are_the_same_data() -> Result<()> {
    with_plugin(Backend::Local, Job::WithoutPolicy, |plugin| {
        let volume = plugin.create("shop", "data")?;
        let finding = doctors_finding(plugin)?;
        assert!(
            finding["status"] == "warning" && finding["fix"].to_string().contains("plugin.policy.hcl"),
            "{finding}"
        );

        plugin.api.servers().failure = None;
        assert_eq!(doctors_finding(plugin)?["status"], "ok");

        plugin.register("blog", "data", &volume)?;
        let finding = doctors_finding(plugin)?;
        assert!(finding["status"] == "failure" && finding["subject"] == *volume.id, "{finding}");
        Ok(())
    })
}
