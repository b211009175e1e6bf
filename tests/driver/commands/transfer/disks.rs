//! What a transfer of a disk leaves when it is killed, fails, or meets another user of the disk.

use serde_json::json;

use super::*;
use crate::hcloud::cloud::{CREATE, Cloud, DELETE, DETACH, FIRST, Orchestrate, SECOND, TOKEN, in_cloud, wish};
use crate::linstor::cluster::{self, Attaching, in_cluster};

fn start_import(driver: &Driver, archive: &Path) -> Result<Paused> {
    Paused::import(import(driver, "data", "-").arg("--size=64MiB"), archive)
}

fn start_export(driver: &Driver) -> Result<Paused> {
    Paused::export(export(driver, "data", "-").arg("--format=files"))
}

fn imported(driver: &Driver, archive: &Path) -> Result<Volume> {
    volume_of(&import(driver, "data", archive).arg("--size=64MiB").json()?, Kind::Ext4)
}

fn expect_bulk(sandbox: &Sandbox, target: &Path) -> Result<()> {
    cmd!("cmp", sandbox.path("source/bulk"), target.join("bulk")).map(drop)
}

fn expect_free(cloud: &Cloud, volume: &Volume) -> Result<()> {
    wait_until("the volume is detached and has only its usual label", || {
        let record = cloud.record(volume)?;
        Ok(record["server"].is_null() && record["labels"] == json!({"managed-by": "csi-driver"}))
    })
}

#[test]
fn an_import_never_takes_a_hetzner_volume_that_a_list_does_not_show() -> Result<()> {
    in_cloud(|cloud| {
        let (driver, archive) = (cloud.driver(FIRST)?, bulky_tar(cloud.sandbox)?);
        // Another caller makes the volume while the import's own request is under way.
        cloud.inject(CREATE, json!({"status": 502, "delay": 1}))?;
        let mut importing = import(&driver, "data", &archive);
        let importing = importing.arg("--size=1G").stderr(Stdio::piped()).spawn()?;
        cloud.wait_for(CREATE, 1)?;
        let (theirs, _) = cloud.seed(Kind::Block, json!({"name": "data"}))?;

        Paused { child: importing, bytes: Vec::new() }.expect_exit(4, "exists already")?;

        assert_eq!(std::os::unix::fs::MetadataExt::blocks(&fs::metadata(cloud.image(&theirs))?), 0);
        cloud.inject(CREATE, json!({"lose_reply": true}))?;
        import(&driver, "other", &archive).arg("--size=1G").text().map(drop)
    })
}

#[test]
fn a_killed_hetzner_import_is_never_usable_and_the_retry_or_the_next_start_clears_it() -> Result<()> {
    in_cloud(|cloud| {
        let (mut first, second, archive) = (cloud.driver(FIRST)?, cloud.driver(SECOND)?, bulky_tar(cloud.sandbox)?);
        let paused = start_import(&first, &archive)?;
        first.restart()?;
        paused.expect_exit(5, "stopped answering")?;
        wait_until("the unfinished volume is deleted", || Ok(cloud.volumes()?.is_empty()))?;

        let paused = start_import(&first, &archive)?;
        first.kill()?;
        paused.expect_exit(5, "stopped answering")?;
        let shown = stowage(&second, ["volume", "show", "data"]).json()?;
        assert!(shown["problem"].as_str().is_some_and(|problem| problem.contains("import has not finished")));
        for server in [FIRST, SECOND] {
            second.attach(&volume_of(&shown, Kind::Ext4)?, server).assert_fails(Code::FailedPrecondition, "import");
        }
        second.create_with(wish("data", Kind::Ext4)).assert_fails(Code::FailedPrecondition, "import");

        let volume = imported(&second, &archive)?;

        first.restart()?;
        wait_until("it has looked", || Ok(first.log()?.matches("cleared up after").count() == 2))?;
        assert_eq!(cloud.volumes()?.len(), 1);
        expect_free(cloud, &volume)?;
        expect_bulk(cloud.sandbox, &Orchestrate::bring_up(&*second, &volume)?)
    })
}

#[test]
fn a_killed_linstor_import_is_never_usable_and_the_retry_or_the_next_start_clears_it() -> Result<()> {
    in_cluster(|cluster| {
        let (mut first, second) = (cluster.driver("n1")?, cluster.driver("n2")?);
        let archive = bulky_tar(cluster.sandbox)?;
        let paused = start_import(&first, &archive)?;
        import(&second, "data", &archive).arg("--size=64MiB").assert_exits(4, "in use");
        first.restart()?;
        paused.expect_exit(5, "stopped answering")?;
        wait_until("the unfinished volume is deleted", || Ok(cluster.names("resources")?.is_empty()))?;

        let paused = start_import(&first, &archive)?;
        first.kill()?;
        paused.expect_exit(5, "stopped answering")?;
        let unfinished = Volume::with_id("data", Kind::Ext4);
        assert!(stowage(&second, ["volume", "show", "data"]).text()?.contains("import has not finished"));
        second.attach_to(&unfinished, "n2").assert_fails(Code::FailedPrecondition, "import");
        for wish in
            [cluster::class("data", Kind::Ext4, &[]), cluster::class("copy", Kind::Ext4, &[]).cloning(&unfinished)]
        {
            second.create_with(wish).assert_fails(Code::FailedPrecondition, "import");
        }

        let volume = imported(&second, &archive)?;

        first.restart()?;
        wait_until("it has looked", || Ok(first.log()?.matches("cleared up after").count() == 2))?;
        expect_bulk(cluster.sandbox, &Attaching::bring_up(&second, &volume)?)
    })
}

/// Leaves the driver stopped.
fn kill_in_an_import(cloud: &Cloud, driver: &mut Driver, archive: &Path) -> Result<Volume> {
    let paused = start_import(driver, archive)?;
    driver.kill()?;
    paused.expect_exit(5, "stopped answering")?;
    Ok(Volume::with_id(&cloud.volumes()?[0]["id"].to_string(), Kind::Ext4))
}

#[test]
fn a_killed_hetzner_import_that_another_driver_has_mounted_becomes_the_workloads() -> Result<()> {
    in_cloud(|cloud| {
        let mut driver = cloud.driver(FIRST)?;
        let volume = kill_in_an_import(cloud, &mut driver, &bulky_tar(cloud.sandbox)?)?;
        // Another driver's controller finds it attached, and changes nothing.
        let other = cloud.process("other", FIRST, r#""$0" serve --backend hcloud"#)?;
        let other = ready(other.env("HCLOUD_TOKEN", TOKEN))?;
        write_payload(&other.mount_with(other.mount_request(&volume, "pod"))?, "the workload's")?;

        driver.restart()?;

        wait_until("it has looked", || Ok(driver.log()?.contains("cleared up after")))?;
        assert_eq!(cloud.holder(&volume)?, Some(FIRST));
        Orchestrate::take_down(&*other, &volume)?;
        expect_payload(&Orchestrate::bring_up(&*driver, &volume)?, "the workload's")
    })
}

#[test]
fn a_killed_hetzner_import_that_another_driver_may_have_used_goes_only_when_it_is_deleted() -> Result<()> {
    in_cloud(|cloud| {
        let (mut first, second, archive) = (cloud.driver(FIRST)?, cloud.driver(SECOND)?, bulky_tar(cloud.sandbox)?);
        let volume = kill_in_an_import(cloud, &mut first, &archive)?;
        let expect_refusal = || import(&second, "data", &archive).arg("--size=64MiB").assert_exits(4, "may have used");

        cloud.move_to(&volume, None)?;
        first.restart()?;
        wait_until("it has looked", || Ok(first.log()?.contains("up after a transfer")))?;
        assert_eq!(cloud.volumes()?.len(), 1);

        cloud.move_to(&volume, Some(SECOND))?;
        expect_refusal();
        second.delete(&volume).assert_fails(Code::FailedPrecondition, "server 42");
        assert_eq!(cloud.holder(&volume)?, Some(SECOND));

        cloud.move_to(&volume, None)?;
        expect_refusal();
        second.delete(&volume)?;
        wait_until("it stops trying", || Ok(first.log()?.contains("cleared up after")))
    })
}

#[test]
fn a_killed_linstor_import_that_upstream_has_finished_is_an_ordinary_volume() -> Result<()> {
    in_cluster(|cluster| {
        let (mut driver, archive) = (cluster.driver("n1")?, bulky_tar(cluster.sandbox)?);
        let paused = start_import(&driver, &archive)?;
        driver.kill()?;
        paused.expect_exit(5, "stopped answering")?;
        let completed = json!({"override_props": {"Aux/csi-provisioning-completed-by": "linstor-csi/1.12.0"}});
        cluster.call(reqwest::Method::PUT, "v1/resource-definitions/data", completed)?;

        driver.restart()?;

        wait_until("it has looked", || Ok(driver.log()?.contains("cleared up after")))?;
        assert_eq!(cluster.names("resources")?, ["data"]);
        write_payload(&Attaching::bring_up(&driver, &Volume::with_id("data", Kind::Ext4))?, "the workload's")
    })
}

#[test]
fn a_hetzner_volume_that_an_import_has_to_leave_is_named_and_can_be_deleted() -> Result<()> {
    in_cloud(|cloud| {
        let (mut driver, archive) = (cloud.driver(FIRST)?, bulky_tar(cloud.sandbox)?);
        let paused = start_import(&driver, &archive)?;
        cloud.inject(DELETE, json!({ "status": 423, "code": "protected", "times": -1 }))?;
        driver.terminate()?;
        paused.expect_exit(1, "is incomplete and could not be removed")?;
        cloud.heal()?;
        let second = cloud.driver(SECOND)?;

        stowage(&second, ["volume", "delete", "data", "--yes"]).text()?;

        assert_eq!(cloud.volumes()?.len(), 0);
        Ok(())
    })
}

#[test]
fn a_transfer_succeeds_though_its_detach_fails_and_detaches_later() -> Result<()> {
    in_cloud(|cloud| {
        let (driver, archive) = (cloud.driver(FIRST)?, cloud.sandbox.path("data.tar"));
        let refuse_a_detach = || cloud.inject(DETACH, json!({ "status": 423, "code": "protected" }));
        refuse_a_detach()?;
        let volume = imported(&driver, &bulky_tar(cloud.sandbox)?)?;
        expect_free(cloud, &volume)?;
        refuse_a_detach()?;

        export(&driver, "data", &archive).arg("--format=files").text()?;

        shell(cloud.sandbox.root(), "tar -xOf data.tar ./bulk | cmp - source/bulk")?;
        expect_free(cloud, &volume)
    })
}

#[test]
fn the_hetzner_volume_of_a_killed_export_is_freed_by_the_next_start_or_for_a_workload() -> Result<()> {
    in_cloud(|cloud| {
        let (mut first, second) = (cloud.driver(FIRST)?, cloud.driver(SECOND)?);
        let volume = imported(&first, &bulky_tar(cloud.sandbox)?)?;
        let paused = start_export(&first)?;
        first.restart()?;
        paused.kill()?;
        expect_free(cloud, &volume)?;

        let paused = start_export(&first)?;
        first.kill()?;
        paused.kill()?;

        expect_bulk(cloud.sandbox, &Orchestrate::bring_up(&*second, &volume)?)
    })
}

#[test]
fn an_export_that_loses_its_hetzner_volume_to_another_server_fails() -> Result<()> {
    in_cloud(|cloud| {
        let (first, second) = (cloud.driver(FIRST)?, cloud.driver(SECOND)?);
        let volume = imported(&first, &bulky_tar(cloud.sandbox)?)?;
        let paused = start_export(&first)?;
        export(&second, "data", "-").assert_exits(4, "in use on server 41");

        second.attach(&volume, SECOND)?;

        paused.expect_exit(4, "a workload has asked")?;
        assert_eq!(cloud.holder(&volume)?, Some(SECOND));
        Ok(())
    })
}

#[test]
fn the_linstor_attachment_of_a_killed_export_goes_at_the_next_start_or_the_next_attach() -> Result<()> {
    in_cluster(|cluster| {
        let (mut bare, other) = (cluster.driver("bare")?, cluster.driver("n1")?);
        let volume = imported(&other, &bulky_tar(cluster.sandbox)?)?;
        let paused = start_export(&bare)?;
        assert_eq!(cluster.layout(&volume)?, "n1 bare:diskless");
        bare.restart()?;
        paused.kill()?;
        wait_until("the volume is detached", || Ok(cluster.layout(&volume)? == "n1"))?;

        let paused = start_export(&bare)?;
        bare.kill()?;
        paused.kill()?;
        other.attach_to(&volume, "n1")?;

        assert_eq!(cluster.layout(&volume)?, "n1");
        assert!(!cluster.resource(&volume)?["props"].to_string().contains("holder"));
        Ok(())
    })
}

/// `attach` goes through another controller than `driver`, and `is_attached` asks the backend.
fn keeps_what_an_orchestrator_attaches(
    driver: &Driver,
    attach: impl Fn() -> Result<()>,
    detach: impl Fn() -> Result<()>,
    is_attached: impl Fn() -> Result<bool>,
) -> Result<()> {
    let mount = || stowage(driver, ["volume", "mount", "data"]).arg(driver.kubelet().join("by-hand")).text();
    let unmount = || stowage(driver, ["volume", "unmount", "data"]).text();
    let paused = start_export(driver)?;
    attach()?;
    paused.expect_exit(0, "")?;
    assert!(is_attached()?, "the export has undone the attachment");

    mount().and_then(|_| unmount())?;
    assert!(is_attached()?, "the unmount has undone an earlier attachment");
    detach()?;
    mount()?;
    attach()?;
    unmount()?;
    assert!(is_attached()?, "the unmount has undone a later attachment");

    detach()?;
    mount().and_then(|_| unmount())?;
    assert!(!is_attached()?);
    Ok(())
}

#[test]
fn neither_an_export_nor_a_mount_by_hand_undoes_an_orchestrators_hetzner_attachment() -> Result<()> {
    in_cloud(|cloud| {
        let (driver, controller) = (cloud.driver(FIRST)?, cloud.driver(SECOND)?);
        let volume = imported(&driver, &bulky_tar(cloud.sandbox)?)?;
        keeps_what_an_orchestrator_attaches(
            &driver,
            || Ok(controller.attach(&volume, FIRST).map(drop)?),
            || Ok(controller.detach(&volume, FIRST)?),
            || Ok(cloud.holder(&volume)?.is_some()),
        )?;
        expect_free(cloud, &volume)
    })
}

#[test]
fn neither_an_export_nor_a_mount_by_hand_undoes_an_orchestrators_linstor_attachment() -> Result<()> {
    in_cluster(|cluster| {
        let (driver, controller) = (cluster.driver("bare")?, cluster.driver("n1")?);
        let volume = imported(&controller, &bulky_tar(cluster.sandbox)?)?;
        keeps_what_an_orchestrator_attaches(
            &driver,
            || Ok(controller.attach_to(&volume, "bare").map(drop)?),
            || Ok(controller.detach_from(&volume, "bare")?),
            || Ok(cluster.layout(&volume)?.contains("bare")),
        )
    })
}
