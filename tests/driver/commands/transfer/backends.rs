//! Moving between nodes and between backends.

use serde_json::json;

use super::*;
use crate::hcloud::cloud::{DETACH, FIRST, Orchestrate, SECOND, in_cloud};
use crate::linstor::cluster::in_cluster;
use crate::peers::cluster::{on, three};
use crate::shared::site::{Site, test_on};

#[test]
fn a_local_volume_moves_to_the_node_that_is_asked_under_a_name_that_no_node_has() -> Result<()> {
    sandbox(|sandbox| {
        let ([a, b, mut c], archive) = (three(sandbox)?, sandbox.path("data.tar"));
        let source = a.create_with(on("node-a", "data"))?;
        write_payload(&a.mount(&source)?, "moves")?;
        export(&b, "data", &archive).text()?;

        import(&b, "data", &archive).assert_exits(4, "exists already");
        let overtaken = Paused::import(&mut import(&b, "raced", "-"), &bulky_tar(sandbox)?)?;
        c.create_with(on("node-c", "raced"))?;
        overtaken.expect_exit(4, "exists already")?;
        c.kill()?;
        import(&b, "moved", &archive).assert_exits(5, "cannot tell whether the name");
        stowage(&b, ["node", "forget", "node-c", "--yes"]).text()?;
        let moved = volume_of(&import(&b, "moved", &archive).json()?, Kind::Directory)?;

        expect_volumes(sandbox, &b, 1)?;
        expect_payload(&b.mount(&moved)?, "moves")
    })
}

test_on!(a_shared_volume_is_exported_on_any_node_and_a_write_on_another_is_seen: Bindfs);
fn a_shared_volume_is_exported_on_any_node_and_a_write_on_another_is_seen(site: &mut Site) -> Result<()> {
    let [a, b, _] = site.start()?;
    let volume = volume_of(&import(&a, "data", bulky_tar(site.sandbox)?).json()?, Kind::Directory)?;
    let target = a.mount(&volume)?;
    let paused = Paused::export(&mut export(&b, "data", "-"))?;

    shell(&target, "echo changed | dd of=bulk conv=notrunc status=none")?;

    paused.expect_exit(4, "torn")?;
    write_payload(&site.sandbox.folder("export/media")?, "existing")?;
    let report = pipe(&mut export(&b, "folder:media", "-"), &mut import(&b, "adopted", "-"))?;
    expect_payload(&a.mount(&volume_of(&report, Kind::Directory)?)?, "existing")
}

#[test]
fn files_move_from_a_local_volume_to_a_hetzner_one_and_back() -> Result<()> {
    in_cloud(|cloud| {
        let (local, first, second) = (cloud.sandbox.driver().start()?, cloud.driver(FIRST)?, cloud.driver(SECOND)?);
        let original = describe(&local.target(&filled(&local, "data", Kind::Directory, VARIETY)?, "pod"))?;

        let moved = volume_of(&pipe(&mut export(&local, "data", "-"), &mut import(&first, "data", "-"))?, Kind::Ext4)?;

        assert_eq!(cloud.holder(&moved)?, None);
        assert_eq!(describe(&second.bring_up(&moved)?)?, original);
        export(&first, "data", "-").assert_exits(4, "in use on server 42");
        export(&second, "data", "-").assert_exits(4, "stop the workload");
        assert_eq!(cloud.holder(&moved)?, Some(SECOND));
        second.take_down(&moved)?;

        let mut exporting = export(&first, "data", "-");
        let back = pipe(exporting.arg("--format=files"), import(&local, "back", "-").args(["--size", "32MiB"]))?;

        assert_eq!(cloud.holder(&moved)?, None);
        assert_eq!(describe(&local.mount(&volume_of(&back, Kind::Ext4)?)?)?, original);
        Ok(())
    })
}

#[test]
fn an_import_deletes_the_hetzner_volume_that_it_could_not_fill_and_no_other() -> Result<()> {
    in_cloud(|cloud| {
        let (mut driver, archive) = (cloud.driver(FIRST)?, bulky_tar(cloud.sandbox)?);
        let importing = |driver: &Driver, name: &str| {
            let mut command = import(driver, name, "-");
            command.arg("--size=1G");
            command
        };
        // Hetzner knows the second by a shorter name.
        for name in ["kept", &"long".repeat(20)] {
            driver.provision(name)?;
            importing(&driver, name).stdin(fs::File::open(&archive)?).assert_exits(4, "exists already");
        }

        Paused::import(&mut importing(&driver, "data"), &archive)?.kill()?;
        wait_until("the new volume is deleted", || Ok(cloud.volumes()?.len() == 2))?;
        let paused = Paused::import(&mut importing(&driver, "data"), &archive)?;
        assert_eq!(cloud.volumes()?.len(), 3);
        assert!(driver.terminate()?.success());

        paused.expect_exit(5, "shutting down")?;
        assert_eq!(cloud.volumes()?.len(), 2);
        Ok(())
    })
}

#[test]
fn a_shutdown_waits_for_an_import_that_is_tidying_up_after_its_command() -> Result<()> {
    in_cloud(|cloud| {
        let (mut driver, archive) = (cloud.driver(FIRST)?, bulky_tar(cloud.sandbox)?);
        cloud.inject(DETACH, json!({ "delay": 1 }))?;
        Paused::import(import(&driver, "data", "-").arg("--size=1G"), &archive)?.kill()?;
        cloud.wait_for(DETACH, 1)?;

        assert!(driver.terminate()?.success());

        assert_eq!(cloud.volumes()?.len(), 0);
        Ok(())
    })
}

#[test]
fn a_hetzner_volume_stays_attached_for_the_workload_that_ends_its_export() -> Result<()> {
    in_cloud(|cloud| {
        let (driver, archive) = (cloud.driver(FIRST)?, bulky_tar(cloud.sandbox)?);
        let volume = volume_of(&import(&driver, "data", archive).arg("--size=1G").json()?, Kind::Ext4)?;
        let paused = Paused::export(export(&driver, "data", "-").arg("--format=files"))?;

        driver.attach(&volume, FIRST)?;

        paused.expect_exit(4, "a workload has asked")?;
        assert_eq!(cloud.holder(&volume)?, Some(FIRST));
        write_payload(&driver.bring_up(&volume)?, "writable")
    })
}

#[test]
fn an_image_and_files_move_through_linstor() -> Result<()> {
    use crate::linstor::cluster::Attaching;
    in_cluster(|cluster| {
        let (local, linstor) = (cluster.sandbox.node("local").start()?, cluster.driver("n1")?);
        let (source, _) = local.mounted("data", Kind::Ext4)?;
        local.unmount(&source)?;

        for format in ["image", "files"] {
            let mut exporting = export(&local, "data", "-");
            let report = pipe(exporting.args(["--format", format]), &mut import(&linstor, format, "-"))?;
            linstor.expect_content(&volume_of(&report, Kind::Ext4)?, "data")?;
        }
        let back = pipe(&mut export(&linstor, "image", "-"), &mut import(&local, "back", "-"))?;

        assert!(back["archive_bytes"].as_i64().is_some_and(|bytes| bytes < 8 * MIB), "{back}");
        expect_payload(&local.mount(&volume_of(&back, Kind::Ext4)?)?, "data")
    })
}

#[test]
fn an_import_never_adopts_a_linstor_volume_that_is_not_listed() -> Result<()> {
    use crate::linstor::cluster::{Attaching, class};
    in_cluster(|cluster| {
        let (driver, archive) = (cluster.driver("n1")?, bulky_tar(cluster.sandbox)?);
        // LINSTOR knows the second by a hash.
        for name in ["data", &"long".repeat(20)] {
            let volume = driver.filled(class(name, Kind::Ext4, &[]))?;
            let leftover = json!({ "override_props": { "Aux/stowage-unfinished": "empty" } });
            cluster.call(reqwest::Method::PUT, &format!("v1/resource-definitions/{}", volume.id), leftover)?;
            let changes = cluster.changes()?.len();

            import(&driver, name, &archive).arg("--size=32MiB").assert_exits(4, "exists already");

            assert_eq!(cluster.changes()?.len(), changes);
            driver.expect_content(&volume, name)?;
        }
        Ok(())
    })
}

#[test]
fn an_export_takes_away_only_the_linstor_attachment_that_it_made() -> Result<()> {
    use crate::linstor::cluster::{Attaching, wish};
    in_cluster(|cluster| {
        let driver = cluster.driver("bare")?;
        let volume = driver.filled(wish("data", Kind::Ext4))?;
        export(&driver, "data", cluster.sandbox.path("first.tar")).text()?;
        assert_eq!(cluster.layout(&volume)?, "n1 n2 n3");
        driver.attach_to(&volume, "bare")?;

        export(&driver, "data", cluster.sandbox.path("second.tar")).text()?;

        assert_eq!(cluster.layout(&volume)?, "n1 n2 n3 bare:diskless");
        Ok(())
    })
}
