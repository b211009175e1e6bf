//! Unpublish never deletes a file, and never hangs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;

use crate::harness::*;

/// What a pod writes when its volume is not really there.
fn write_stray_files(target: &Path, text: &str) -> Result<()> {
    fs::create_dir_all(target.join("folder"))?;
    Ok(fs::write(target.join("folder/stray"), text)?)
}

/// The content of every rescued stray file. The log must name the folder of each.
fn rescued_files(driver: &Driver) -> Result<Vec<String>> {
    for folder in driver.pool_entries("rescued")? {
        assert!(driver.log()?.contains(&folder), "the log does not name {folder}");
    }
    let paths = cmd!("find", driver.pool().join("rescued"), "-path", "*/folder/stray")?;
    let mut contents = paths.lines().map(fs::read_to_string).collect::<Result<Vec<_>, _>>()?;
    contents.sort();
    Ok(contents)
}

#[test]
fn files_in_a_bare_target_are_rescued_each_time() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let volume = driver.create("data", Kind::Directory)?;
        let target = driver.target(&volume, "pod");

        for text in ["first", "second"] {
            write_stray_files(&target, text)?;
            driver.unpublish(&volume, &target)?;
            assert!(!target.exists());
        }

        driver.delete(&volume)?;
        assert_eq!(rescued_files(&driver)?, ["first", "second"]);
        Ok(())
    })
}

#[test]
fn files_hidden_under_a_mount_are_rescued_to_a_pool_on_another_disk() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "tmpfs", 64 * MIB)?;
        let driver = sandbox.driver().pool(disk.path()).start()?;
        let volume = driver.create("data", Kind::Ext4)?;
        write_stray_files(&driver.target(&volume, "pod"), "hidden")?;
        let target = driver.mount(&volume)?;

        driver.unmount(&volume)?;

        assert!(!target.exists());
        assert_eq!(rescued_files(&driver)?, ["hidden"]);
        Ok(())
    })
}

#[test]
fn stray_files_that_do_not_fit_in_the_pool_survive() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "tmpfs", 2 * MIB)?;
        let driver = sandbox.driver().pool(disk.path()).start()?;
        let volume = driver.create_with(NewVolume::new("data", Kind::Directory).size(MIB))?;
        let (target, text) = (driver.target(&volume, "pod"), "x".repeat(4 << 20));
        write_stray_files(&target, &text)?;

        driver.unpublish(&volume, &target).expect_err("the pool is too small");
        assert!(fs::read_to_string(target.join("folder/stray"))? == text);

        cmd!("mount", "-o", "remount,size=16m", disk.path())?;
        driver.unpublish(&volume, &target)?;
        assert!(rescued_files(&driver)? == [text]);
        Ok(())
    })
}

#[test]
fn a_mount_inside_a_bare_target_is_not_emptied() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let volume = driver.create("data", Kind::Directory)?;
        let (target, foreign) = (driver.target(&volume, "pod"), sandbox.folder("foreign")?);
        write_payload(&foreign, "foreign")?;
        cmd!("mount", "--mkdir", "--bind", foreign, target.join("inner"))?;

        driver.unpublish(&volume, &target).expect_err("something is mounted inside");

        expect_payload(&target.join("inner"), "foreign")
    })
}

/// A FUSE mount that stands in for a network filesystem. While its server is stopped, every access hangs.
fn serve_remote_folder(sandbox: &Sandbox) -> Result<(Process, PathBuf)> {
    let (export, mount_point) = (sandbox.folder("export")?, sandbox.folder("remote")?);
    let no_caching = "attr_timeout=0,entry_timeout=0";
    let server = Process::spawn(Command::new("bindfs").args(["-f", "-o", no_caching]).arg(export).arg(&mount_point))?;
    wait_until("bindfs has mounted", || Ok(!mounts_at(&mount_point)?.is_empty()))?;
    Ok((server, mount_point))
}

#[test]
fn volumes_are_unmounted_while_the_pools_server_is_gone() -> Result<()> {
    sandbox(|sandbox| {
        let (server, pool) = serve_remote_folder(sandbox)?;
        let driver = sandbox.driver().pool(pool).start()?;
        let (first, first_target) = driver.mounted("first", Kind::Directory)?;
        let (second, _) = driver.mounted("second", Kind::Directory)?;

        server.signal(Signal::STOP)?;
        // The kubelet goes on asking for stats, and these calls get stuck.
        let (volume_id, volume_path) = (first.id.clone(), first_target.to_string_lossy().into_owned());
        let stats = driver.spawn(proto::NodeGetVolumeStatsRequest { volume_id, volume_path, ..Default::default() });
        driver.unmount(&second)?;
        driver.unmount(&first)?;
        driver.expect_nothing_attached(sandbox)?;

        server.signal(Signal::CONT)?;
        stats.hang_up();
        expect_payload(&driver.mount(&first)?, "first")
    })
}

#[test]
fn a_volume_is_unmounted_after_the_pools_server_has_died() -> Result<()> {
    sandbox(|sandbox| {
        let (server, pool) = serve_remote_folder(sandbox)?;
        let driver = sandbox.driver().pool(pool).start()?;
        let (volume, target) = driver.mounted("data", Kind::Directory)?;

        drop(server);

        assert!(driver.stats(&volume, &target)?.volume_condition.context("no condition")?.abnormal);
        driver.unmount(&volume)?;
        driver.expect_nothing_attached(sandbox)
    })
}

#[test]
fn a_volume_whose_server_is_gone_holds_up_no_other() -> Result<()> {
    sandbox(|sandbox| {
        let (server, remote) = serve_remote_folder(sandbox)?;
        let driver = sandbox.driver().start()?;
        let stuck = driver.create("stuck", Kind::Directory)?;
        let folder = driver.volume_folder(&stuck);
        cmd!("cp", "--archive", "--no-target-directory", folder, remote)?;
        cmd!("mount", "--bind", remote, folder)?;

        server.signal(Signal::STOP)?;
        let stage = driver.spawn(driver.stage_request(&stuck));
        for kind in [Kind::Directory, Kind::Ext4] {
            let (other, _) = driver.mounted(&format!("{kind:?}"), kind)?;
            driver.unmount(&other)?;
            driver.delete(&other)?;
        }

        assert!(!stage.is_finished());
        server.signal(Signal::CONT)?;
        Ok(stage.wait().map(drop)?)
    })
}

// Unstaging an image has to write to it, so only unpublish can finish.
test_each_kind!(an_image_is_unpublished_while_the_pools_server_is_gone: Ext4, Block);
fn an_image_is_unpublished_while_the_pools_server_is_gone(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let (server, pool) = serve_remote_folder(sandbox)?;
    let driver = sandbox.driver().pool(pool).start()?;
    // A driver asks about the loop devices of every volume with this name, and so would wait for another test's server.
    let (volume, target) = driver.mounted(&format!("remote-{kind:?}"), kind)?;

    server.signal(Signal::STOP)?;
    let unpublished = driver.unpublish(&volume, &target);
    server.signal(Signal::CONT)?;

    unpublished?;
    assert!(!target.exists());
    driver.unstage(&volume)?;
    driver.expect_nothing_attached(sandbox)
}

#[test]
fn unpublishing_an_unknown_volume_touches_no_file() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (_, target) = driver.mounted("data", Kind::Ext4)?;
        write_stray_files(&target, "kept")?;
        fs::write(target.join("empty"), "")?;
        let key = format!("vol-{:032}", 0);

        for id in ["junk".to_owned(), format!("{key}@node-a"), format!("{key}@elsewhere")] {
            for path in ["folder", "empty"] {
                let unknown = Volume::with_id(&id, Kind::Directory);
                driver.unpublish(&unknown, &target.join(path)).assert_fails(Code::NotFound, "does not exist");
            }
        }

        assert!(target.join("empty").exists() && target.join("folder/stray").exists());
        Ok(())
    })
}

#[test]
fn a_node_that_was_renamed_still_unmounts() -> Result<()> {
    sandbox(|sandbox| {
        let mut driver = sandbox.driver().start()?;
        let (volume, _) = driver.mounted("data", Kind::Directory)?;
        driver.terminate()?;
        let renamed = driver.settings().node_id("renamed").start()?;

        renamed.unmount(&volume)?;

        renamed.expect_nothing_attached(sandbox)
    })
}

#[test]
fn a_volume_under_a_foreign_mount_is_not_reported_unpublished() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (volume, target) = driver.mounted("data", Kind::Directory)?;
        cmd!("mount", "-t", "tmpfs", "foreign", target)?;

        driver.unpublish(&volume, &target).assert_fails(Code::FailedPrecondition, "mounted over");

        assert_eq!(mounts_at(&target)?.len(), 2);
        cmd!("umount", target)?;
        Ok(driver.unpublish(&volume, &target)?)
    })
}

#[test]
fn a_directory_is_unmounted_without_a_search_for_loop_devices() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (volume, _) = driver.mounted("data", Kind::Directory)?;

        cmd!("mount", "-t", "tmpfs", "none", "/sys")?;
        let unmounted = driver.unmount(&volume);
        cmd!("umount", "/sys")?;

        unmounted?;
        driver.expect_nothing_attached(sandbox)
    })
}
