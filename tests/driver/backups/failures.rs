//! Kills, damage, and a prune beside a backup.

use super::servers::Server;
use super::*;

#[test]
fn a_killed_backup_is_never_listed_and_leaves_nothing() -> Result<()> {
    sandbox(|sandbox| {
        let (server, pool) = (Server::rest(sandbox)?, sandbox.disk("pool", "xfs", 512 * MIB)?);
        let mut driver = server.repository.on(sandbox.driver().pool(pool.path())).start()?;
        let source = driver.target(&filled(&driver, "data", Kind::Ext4, "true")?, "pod");
        let mounts = sandbox.mounts()?;
        for (request, victim) in [("POST /data/", "driver"), ("POST /index/", "container"), ("POST /data/", "worker")] {
            shell(&source, "head -c 1M /dev/urandom >bulk")?;
            let mut command = server.hold(request, || in_background(&driver, "backup create data"))?;

            match victim {
                "driver" => driver.restart()?,
                "container" => driver.kill_with_guardian().and_then(|()| driver.restart())?,
                _ => drop(shell(
                    sandbox.root(),
                    "kill -9 $(grep -l 'backup-worke[r]' /proc/[0-9]*/cmdline | cut -d/ -f3)",
                )?),
            }

            assert!(!command.wait()?.success());
            server.mend();
            sandbox.expect_loop_devices(1)?;
            wait_until("the pool has no drafts", || Ok(driver.pool_entries("tmp")?.is_empty()))?;
            assert_eq!((sandbox.mounts()?, is_frozen(&source)?), (mounts.clone(), false), "{victim}");
            assert_eq!((listed(&driver)?.len(), driver.list_snapshots()?.len()), (0, 0), "{victim}");
        }
        back_up(&driver, "data")?;
        server.repository.expect_sound()?;
        assert_eq!(describe(&restored(&driver, "copy", "data", Kind::Ext4)?)?, describe(&source)?);
        Ok(())
    })
}

test_each_kind!(a_killed_restore_leaves_no_volume_and_is_repeated: Directory, Ext4);
fn a_killed_restore_leaves_no_volume_and_is_repeated(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let server = Server::rest(sandbox)?;
    let mut driver = server.repository.on(sandbox.driver()).start()?;
    let volume = filled(&driver, "data", kind, "head -c 1M /dev/urandom >bulk")?;
    let expected = describe(&driver.target(&volume, "pod"))?;
    back_up(&driver, "data")?;
    driver.unmount(&volume)?;
    let (client, drafts) = (driver.client(), driver.pool().join("tmp"));
    // The folders' listings are in the cache, so only the contents are fetched once the volume is being built.
    server.set_rule(move |request| {
        let is_building = fs::read_dir(&drafts).is_ok_and(|mut names| names.next().is_some());
        if is_building && request.starts_with("GET /data/") {
            super::servers::Fault::Hold
        } else {
            super::servers::Fault::None
        }
    });
    let _command = in_background(&client, "volume create copy --from-backup data")?;
    wait_until("the restore has begun", || Ok(!driver.pool_entries("tmp")?.is_empty()))?;

    driver.kill_with_guardian().and_then(|()| driver.restart())?;

    server.mend();
    crate::commands::transfer::expect_volumes(sandbox, &driver, 1)?;
    assert_eq!(describe(&restored(&driver, "copy", "data", kind)?)?, expected);
    Ok(())
}

#[test]
fn a_damaged_or_cut_repository_gives_an_error_and_no_volume() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, _) = start(sandbox)?;
        let volume = filled(&driver, "data", Kind::Directory, "head -c 1M /dev/urandom >bulk")?;
        back_up(&driver, "data")?;
        write_payload(&driver.target(&volume, "pod"), "later")?;
        driver.unmount(&volume)?;
        let (packs, change) =
            (stored_files(sandbox, "data")?, "printf damage | dd of=$file bs=1 seek=100 conv=notrunc");
        let [index, snapshot] =
            ["index", "snapshots"].map(|folder| Ok::<_, anyhow::Error>(stored_files(sandbox, folder)?.remove(0)));
        let (index, snapshot) = (index?, snapshot?);
        let cases = [
            (&packs[0], change),
            (&packs[0], "truncate -s 500K $file"),
            (&packs[0], "rm $file"),
            (&packs[1], change),
            (&index, "truncate -s -1 $file"),
            (&index, "rm $file"),
            (&snapshot, change),
        ];
        for (file, harm) in cases {
            let sound = fs::read(file)?;
            shell(sandbox.root(), &format!("file={file:?}; {harm}"))?;

            for line in ["volume create copy --from-backup data", "backup check --read-data"] {
                typed(&driver, line).assert_exits(1, "damaged");
            }

            crate::commands::transfer::expect_volumes(sandbox, &driver, 1)?;
            // The next backup would share the damaged listings, or count on the missing data.
            if *file == packs[1] || harm.contains("500K") {
                typed(&driver, "backup create data").assert_exits(1, "damaged");
            }
            if harm.contains("500K") {
                typed(&driver, "volume restore data --from-backup data --yes").assert_exits(1, "damaged");
            }
            fs::write(file, sound)?;
        }
        typed(&driver, "backup check --read-data").text()?;
        expect_payload(&driver.mount(&volume)?, "later")
    })
}

/// The running backup counts on data that no listed backup needs any more.
#[test]
fn a_prune_beside_a_backup_loses_nothing() -> Result<()> {
    sandbox(|sandbox| {
        let server = Server::rest(sandbox)?;
        let (driver, direct) = (server.repository.on(sandbox.driver()).start()?, Repository::folder(sandbox)?);
        let source = driver.target(&filled(&driver, "data", Kind::Directory, "head -c 1M /dev/urandom >old")?, "pod");
        let hold_a_backup = || {
            let earlier = listed(&driver)?;
            shell(&source, "head -c 1M /dev/urandom >new")?;
            let running = server.hold("POST /data/", || in_background(&driver, "backup create data"))?;
            typed(&driver, "backup delete --yes").args(earlier.iter().map(id_of)).text().map(|_| running)
        };
        back_up(&driver, "data")?;

        let mut running = hold_a_backup()?;
        let mut own_prune = in_background(&driver, "backup prune")?;
        direct.restic().arg("prune").assert_exits(11, "already locked");
        assert_eq!(own_prune.exit_status()?, None);
        server.mend();
        assert!(running.wait()?.success() && own_prune.wait()?.success());
        direct.expect_sound()?;

        // An operator who takes the lock for stale costs the backup its work, and it starts again.
        let mut running = hold_a_backup()?;
        run(direct.restic().args(["unlock", "--remove-all"]))?;
        run(direct.restic().arg("prune"))?;
        server.mend();
        assert!(running.wait()?.success());
        direct.expect_sound()?;
        assert_eq!(describe(&restored(&driver, "copy", "data", Kind::Directory)?)?, describe(&source)?);
        Ok(())
    })
}

#[test]
fn a_restore_that_does_not_fit_says_so_and_leaves_no_volume() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, _) = start(sandbox)?;
        driver.unmount(&filled(&driver, "data", Kind::Directory, BULK)?)?;
        back_up(&driver, "data")?;

        typed(&driver, "volume create small --from-backup data --type image --size 8MiB").assert_exits(4, "larger");

        crate::commands::transfer::expect_volumes(sandbox, &driver, 1)
    })
}

#[test]
fn no_backup_builds_on_what_the_repository_has_lost() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, repository) = start(sandbox)?;
        let script = "mkdir folder; head -c 1M /dev/urandom >folder/bulk";
        let source = driver.target(&filled(&driver, "data", Kind::Directory, script)?, "pod");
        back_up(&driver, "data")?;
        let packs = stored_files(sandbox, "data")?;
        shell(&source, "touch later")?;
        back_up(&driver, "data")?;

        packs.iter().try_for_each(fs::remove_file)?;

        typed(&driver, "backup create data").assert_exits(1, "is missing");
        assert_eq!(listed(&driver)?.len(), 2);
        run(repository.restic().args(["repair", "index"]))?;
        back_up(&driver, "data")?;
        assert_eq!(describe(&restored(&driver, "copy", "data", Kind::Directory)?)?, describe(&source)?);
        Ok(())
    })
}
