//! Kills, shutdowns and workloads in the middle of a transfer.

use super::*;

test_each_kind!(a_mounted_image_is_exported_only_as_torn: Ext4, Block);
fn a_mounted_image_is_exported_only_as_torn(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let (driver, archive) = (sandbox.driver().start()?, sandbox.path("data.tar"));
    let (_, target) = driver.mounted("data", kind)?;

    export(&driver, "data", &archive).assert_exits(4, "export a snapshot");
    export(&driver, "data", &archive).args(["--format=files", "--allow-torn"]).assert_exits(4, "stop the workload");

    assert_eq!(export(&driver, "data", &archive).arg("--allow-torn").json()?["torn"], true);
    write_payload(&target, "undisturbed")
}

#[test]
fn a_workload_takes_back_an_image_whose_files_are_being_exported() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let volume = filled(&driver, "data", Kind::Ext4, BULK)?;
        driver.unmount(&volume)?;
        let paused = Paused::export(export(&driver, "data", "-").arg("--format=files"))?;

        write_payload(&driver.mount(&volume)?, "writable")?;

        paused.expect_exit(4, "a workload has asked").map(drop)
    })
}

#[test]
fn a_stalled_export_holds_up_neither_a_deletion_nor_a_shutdown() -> Result<()> {
    sandbox(|sandbox| {
        let mut driver = sandbox.driver().start()?;
        let snapshot = driver.snapshot("nightly", &filled(&driver, "data", Kind::Directory, BULK)?)?;
        let doomed = Paused::export(&mut stowage(&driver, ["snapshot", "export", "nightly", "--allow-torn"]))?;
        let stalled = Paused::export(&mut export(&driver, "data", "-"))?;

        driver.delete_snapshot(&snapshot)?;
        doomed.expect_exit(3, "does not exist")?;
        assert!(driver.terminate()?.success());

        stalled.expect_exit(5, "run this again").map(drop)
    })
}

#[test]
fn an_export_to_a_file_leaves_none_when_it_is_interrupted_or_finds_no_room() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, disk) = (sandbox.driver().start()?, sandbox.disk("small", "tmpfs", MIB)?);
        let (archive, files) = (disk.path().join("data.tar"), || Result::<_>::Ok(fs::read_dir(disk.path())?.count()));
        filled(&driver, "data", Kind::Directory, BULK)?;

        export(&driver, "data", &archive).assert_exits(1, "No space left");
        assert_eq!(files()?, 0);

        driver.signal(rustix::process::Signal::STOP)?;
        let mut waiting = Process::spawn(&mut export(&driver, "data", &archive))?;
        wait_until("the command has begun its file", || Ok(files()? == 1))?;
        waiting.signal(rustix::process::Signal::INT)?;

        assert_eq!((waiting.wait()?.code(), files()?), (Some(1), 0));
        Ok(())
    })
}

#[test]
fn a_hang_up_ends_an_export_and_leaves_no_file_unless_it_is_ignored() -> Result<()> {
    use rustix::process::Signal;
    sandbox(|sandbox| {
        let (driver, folder) = (sandbox.driver().start()?, sandbox.folder("backups")?);
        driver.create("data", Kind::Directory)?;
        let files = || Result::<_>::Ok(fs::read_dir(&folder)?.count());
        let hang_up = |disposition: &str| -> Result<Process> {
            let plain = export(&driver, "data", folder.join("data.tar"));
            let mut command = Command::new("env");
            command.arg(disposition).arg(plain.get_program()).args(plain.get_args());
            let waiting = Process::spawn(command.env("STOWAGE_ENDPOINT", driver.socket()))?;
            wait_until("the command has begun its file", || Ok(files()? == 1))?;
            waiting.signal(Signal::HUP).map(|()| waiting)
        };
        driver.signal(Signal::STOP)?;

        assert_eq!((hang_up("--default-signal=HUP")?.wait()?.code(), files()?), (Some(1), 0));
        let mut deaf = hang_up("--ignore-signal=HUP")?;
        driver.signal(Signal::CONT)?;

        assert!(deaf.wait()?.success() && folder.join("data.tar").exists());
        Ok(())
    })
}
