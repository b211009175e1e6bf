//! The pool, and what has leaked from it.

use std::fs;

use rustix::process::Signal;

use super::{Report, checkup, doctor};
use crate::harness::*;
use crate::shared::site::{Filesystem, Site};

const ALL_WELL: [&str; 15] = [
    "pool.mounted",
    "pool.lasts",
    "pool.space",
    "pool.inodes",
    "pool.writable",
    "pool.owners",
    "pool.reflinks",
    "pool.overcommit",
    "pool.headroom",
    "pool.damage",
    "pool.errors",
    "pool.frozen",
    "volumes.rescued",
    "leaks.pool_mounts",
    "leaks.loop_devices",
];

fn on_disk(sandbox: &Sandbox, filesystem: &str, bytes: i64) -> Result<(Driver, Disk)> {
    let disk = sandbox.disk("disk", filesystem, bytes)?;
    let driver = sandbox.node("on-disk").pool(disk.path()).start()?;
    driver.probe()?;
    Ok((driver, disk))
}

fn with_no_driver(sandbox: &Sandbox, driver: &mut Driver) -> Result<Report> {
    driver.kill()?;
    Report::of(doctor(sandbox)?.arg("--pool").arg(driver.pool()))
}

#[test]
fn a_healthy_pool_passes_with_its_driver_and_without_and_is_left_as_it_was() -> Result<()> {
    sandbox(|sandbox| {
        let (mut driver, disk) = on_disk(sandbox, "xfs", 512 * MIB)?;
        for kind in [Kind::Directory, Kind::Ext4, Kind::Block] {
            let (volume, _) = driver.mounted(&format!("{kind:?}"), kind)?;
            driver.publish_read_only(&volume, "reader")?;
            driver.snapshot(&format!("{kind:?}"), &volume)?;
        }
        let state = || Result::<_>::Ok((cmd!("find", disk.path(), "-printf", "%p %s\n")?, sandbox.mounts()?));
        let before = state()?;

        let reports = [checkup(sandbox, &driver)?, with_no_driver(sandbox, &mut driver)?];

        for (report, finder) in reports.iter().zip([Some("local.stowage.csi"), None]) {
            assert_eq!(report.failures(), [""; 0], "{report:#?}");
            report.expect_ok(&ALL_WELL);
            report.expect("pool.damage", "ok", &[": 6"]);
            assert_eq!(report.expect("leaks.loop_devices", "ok", &[": 2"]).driver.as_deref(), finder);
        }
        assert_eq!(state()?, before);
        Ok(())
    })
}

#[test]
fn a_pool_whose_disk_is_unmounted_fails_and_nothing_is_written_beneath() -> Result<()> {
    sandbox(|sandbox| {
        let (mut driver, disk) = on_disk(sandbox, "ext4", 64 * MIB)?;
        disk.unmount()?;

        for report in [checkup(sandbox, &driver)?, with_no_driver(sandbox, &mut driver)?] {
            report.expect("pool.mounted", "failure", &["probably not mounted", "mount the disk"]);
            assert_eq!(report.failures(), ["pool.mounted"]);
        }
        assert!(is_bare(disk.path())?);
        Ok(())
    })
}

#[test]
fn headroom_that_leaves_nothing_to_grant_is_a_warning() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().flags(["--headroom=1EiB"]).start()?;
        checkup(sandbox, &driver)?.expect("pool.headroom", "warning", &["refused", "--headroom"]);
        Ok(())
    })
}

#[test]
fn a_pool_is_watched_as_it_is_overcommitted_fills_up_and_turns_read_only() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, disk) = on_disk(sandbox, "tmpfs", 64 * MIB)?;
        let image = |name| NewVolume::new(name, Kind::Block).size(40 * MIB);
        driver.create_with(image("first"))?;
        let report = checkup(sandbox, &driver)?;
        report.expect_ok(&["pool.overcommit", "pool.space", "pool.inodes"]);
        report.expect("pool.lasts", "warning", &["in memory"]);
        report.expect("pool.reflinks", "ok", &["no reflinks"]);

        driver.create_with(image("second"))?;
        checkup(sandbox, &driver)?.expect("pool.overcommit", "warning", &["80.0 MiB", "preallocate=false"]);

        cmd!("fallocate", "--length", "60M", disk.path().join("ballast"))?;
        checkup(sandbox, &driver)?.expect("pool.space", "warning", &["of 64.0 MiB", "grow"]);

        assert!(fs::write(disk.path().join("rest"), vec![1; 5 << 20]).is_err());
        let inodes = cmd!("df", "--output=iused", disk.path())?.lines().last().context("no count")?.trim().to_owned();
        cmd!("mount", "-o", format!("remount,nr_inodes={inodes}"), disk.path())?;
        assert_eq!(checkup(sandbox, &driver)?.failures(), ["pool.space", "pool.inodes", "pool.writable"]);

        cmd!("mount", "-o", "remount,ro", disk.path())?;
        let report = checkup(sandbox, &driver)?;
        report.expect("pool.writable", "failure", &["read-write"]);
        assert_eq!(report.statuses("pool.reflinks"), ["skipped"]);
        Ok(())
    })
}

#[test]
fn a_pool_that_would_go_with_its_container_fails() -> Result<()> {
    sandbox(|sandbox| {
        sandbox.disk("node-a", "tmpfs", MIB)?;

        let report = Report::of(doctor(sandbox)?.env("NOMAD_ALLOC_DIR", "/alloc").env("NOMAD_ALLOC_ID", "1"))?;

        report.expect("pool.lasts", "failure", &["in memory", "volumes = ["]);
        Ok(())
    })
}

#[test]
fn damaged_frozen_and_rescued_volumes_are_named() -> Result<()> {
    sandbox(|sandbox| {
        let mut driver = sandbox.driver().start()?;
        let (cut, garbled) = (driver.create("cut", Kind::Block)?, driver.create("garbled", Kind::Directory)?);
        fs::write(driver.image(&cut), "")?;
        fs::write(driver.volume_folder(&garbled).join("record.json"), "{")?;
        let (stray, target) = driver.mounted("stray", Kind::Directory)?;
        cmd!("umount", target)?;
        write_payload(&target, "beside the volume")?;
        driver.unpublish(&stray, &target)?;
        // What a kill during a copy leaves in the pool.
        let frozen = driver.create("frozen", Kind::Ext4)?;
        fs::write(driver.pool().join("frozen").join(frozen.key()), "node-a")?;

        let reports = [checkup(sandbox, &driver)?, with_no_driver(sandbox, &mut driver)?];

        for (report, frozen_status) in reports.iter().zip(["warning", "failure"]) {
            assert_eq!(report.expect("pool.damage", "failure", &["its image has 0"]).subject.as_ref(), Some(&cut.id));
            report.expect("pool.damage", "failure", &[&garbled.id, "record.json", "backup"]);
            report.expect("pool.frozen", frozen_status, &[&frozen.id, "driver"]);
            report.expect("volumes.rescued", "warning", &["pool/rescued", "sets: 1"]);
        }
        Ok(())
    })
}

#[test]
fn a_leaked_loop_device_is_found_and_its_fix_works_but_another_pools_is_not_counted() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, neighbour) = (sandbox.driver().start()?, sandbox.node("node-b").start()?);
        let volume = driver.create("leaked", Kind::Block)?;
        neighbour.create("leaked", Kind::Block)?;
        driver.stage(&volume)?;
        cmd!("umount", driver.staging(&volume).join("device"))?;

        let report = checkup(sandbox, &driver)?;

        let leak = report.expect("leaks.loop_devices", "warning", &[volume.key(), "losetup --detach"]);
        let [device] = &sandbox.loop_devices()?[..] else { bail!("there should be one device") };
        assert!(leak.fix.as_ref().is_some_and(|fix| fix.ends_with(&format!("--detach {}`", device.path.display()))));
        checkup(sandbox, &neighbour)?.expect("leaks.loop_devices", "ok", &[": 0"]);
        device.detach();
        sandbox.expect_loop_devices(0)?;
        checkup(sandbox, &driver)?.expect_ok(&["leaks.loop_devices"]);
        Ok(())
    })
}

#[test]
fn mounts_of_volumes_that_were_deleted_behind_the_drivers_back_fail() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (directory, target) = driver.mounted("deleted directory", Kind::Directory)?;
        let (image, _) = driver.mounted("deleted image", Kind::Ext4)?;
        [&directory, &image].into_iter().try_for_each(|volume| fs::remove_dir_all(driver.volume_folder(volume)))?;

        let report = checkup(sandbox, &driver)?;

        report.expect("leaks.pool_mounts", "failure", &[&target.to_string_lossy(), "umount"]);
        report.expect("leaks.loop_devices", "failure", &[image.key(), "has been deleted"]);
        Ok(())
    })
}

#[test]
fn a_pool_that_hangs_or_is_frozen_does_not_hang_doctor() -> Result<()> {
    sandbox(|sandbox| {
        let mut site = Site::new(sandbox, Filesystem::Bindfs)?;
        let driver = site.node("node-a").start()?;
        driver.probe()?;
        Report::of(&mut doctor(sandbox)?)?.expect_ok(&["pool.mounted", "pool.writable", "pool.damage"]);
        site.signal_client("node-a", Signal::STOP)?;
        let (mut owner, disk) = on_disk(sandbox, "ext4", 64 * MIB)?;
        owner.kill()?;
        cmd!("fsfreeze", "--freeze", disk.path())?;

        let (mut alone, mut on_frozen) = (doctor(sandbox)?, doctor(sandbox)?);
        on_frozen.arg("--pool").arg(disk.path());
        let [alone, on_frozen] = std::thread::scope(|scope| {
            let threads = [&mut alone, &mut on_frozen].map(|command| scope.spawn(|| Report::of(command)));
            checkup(sandbox, &driver)?.expect("pool.mounted", "failure", &["does not answer", "file server"]);
            Result::<_>::Ok(threads.map(|thread| thread.join().expect("no panic")))
        })?;

        alone?.expect("pool.mounted", "failure", &["does not answer", "file server"]);
        on_frozen?.expect("pool.writable", "failure", &["no answer within", "hung disk"]);
        site.signal_client("node-a", Signal::CONT)?;
        wait_until("the pool passes again", || Ok(checkup(sandbox, &driver)?.failures().is_empty()))
    })
}
