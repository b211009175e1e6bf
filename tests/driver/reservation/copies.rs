//! Snapshots of the default volume, and the way to it from a directory.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use super::*;
use crate::commands::transfer::{VARIETY, describe, filled};

test_each_pool!(a_snapshot_that_cannot_fit_is_refused_before_any_writer_is_stopped);
fn a_snapshot_that_cannot_fit_is_refused_before_any_writer_is_stopped(sandbox: &Sandbox, disk: &Disk) -> Result<()> {
    let trace = sandbox.path("trace");
    let tracer = ["strace", "-f", "--seccomp-bpf", "--trace=ioctl", "-o"];
    let driver = driver_on(sandbox, disk).wrapper(tracer).wrapper([&trace]).start()?;
    let pauses = || -> Result<usize> {
        let calls = fs::read_to_string(&trace)?;
        Ok(calls.matches("FIFREEZE").count() + calls.matches("DM_DEV_SUSPEND").count())
    };
    let source = driver.create_with(NewVolume::by_default("source").size(100 * MIB))?;
    write_bulk(&driver.mount(&source)?.join("bulk"), 70)?;
    let ballast = driver.create_with(NewVolume::by_default("ballast").size(driver.capacity()? - 40 * MIB))?;
    // A mapping is started by the same call that suspends it.
    let before = pauses()?;

    for _ in 0..3 {
        driver.snapshot("copy", &source).assert_fails(Code::ResourceExhausted, "can grant");
    }

    assert_eq!(pauses()?, before);
    assert!(driver.list_snapshots()?.is_empty() && driver.pool_entries("tmp")?.is_empty());
    driver.delete(&ballast)?;
    wait_until("the space is back", || {
        cmd!("sync", "--file-system", driver.pool()).and_then(|_| Ok(driver.capacity()? > 200 * MIB))
    })?;
    driver.snapshot("copy", &source)?;
    assert!(pauses()? > before, "the trace would not have shown a freeze");
    Ok(())
}

// Velero's data mover makes such a volume from each snapshot.
test_each_pool!(a_read_only_copy_takes_the_room_of_its_data_and_none_that_is_reserved);
fn a_read_only_copy_takes_the_room_of_its_data_and_none_that_is_reserved(sandbox: &Sandbox, disk: &Disk) -> Result<()> {
    let driver = driver_on(sandbox, disk).start()?;
    let source = driver.create_with(NewVolume::by_default("source").size(200 * MIB))?;
    let target = driver.mount(&source)?;
    write_payload(&target, "saved")?;
    write_bulk(&target.join("bulk"), 10)?;
    let snapshot = driver.snapshot("nightly", &source)?;
    driver.create_with(NewVolume::by_default("ballast").size(driver.capacity()? - 80 * MIB))?;
    let copy = |name| NewVolume::by_default(name).size(200 * MIB).mode(Mode::MultiNodeReaderOnly);

    let writable = copy("writable").restoring(&snapshot).mode(Mode::SingleNodeWriter);
    driver.create_with(writable).assert_fails(Code::ResourceExhausted, "can grant");
    driver.create_with(copy("empty")).assert_fails(Code::ResourceExhausted, "can grant");
    let mut readers = Vec::new();
    for wish in [copy("restored").restoring(&snapshot), copy("cloned").cloning(&source)] {
        let volume = driver.create_with(wish.clone())?;
        assert_eq!(driver.create_with(wish)?, volume);
        readers.push(driver.mount(&volume)?);
        assert!(allocated_bytes(&driver.image(&volume))? < 30 * MIB);
    }

    write_until_full(&disk.path().join("filler"))?;
    fs::remove_file(target.join("bulk"))?;
    assert!(write_until_full(&target.join("all"))? > 150 * MIB);
    for reader in readers {
        expect_payload(&reader, "saved")?;
        assert_eq!(fs::read(reader.join("bulk"))?, vec![1; 10 << 20]);
        assert_eq!(fs::write(reader.join("new"), "").map_err(|it| it.kind()), Err(ErrorKind::ReadOnlyFilesystem));
    }
    Ok(())
}

/// Each transaction moves one unit between two rows on different pages, and counts itself.
const TRANSFER: &str = "BEGIN; \
    UPDATE accounts SET balance = balance - 1, padding = randomblob(3000) WHERE id = (SELECT 1 + abs(random()) % 500); \
    UPDATE accounts SET balance = balance + 1, padding = randomblob(3000) WHERE id = (SELECT 1 + abs(random()) % 500); \
    UPDATE progress SET transfers = transfers + 1; COMMIT;";

test_each_pool!(twelve_snapshots_of_a_busy_database_all_restore_whole);
fn twelve_snapshots_of_a_busy_database_all_restore_whole(sandbox: &Sandbox, disk: &Disk) -> Result<()> {
    let driver = driver_on(sandbox, disk).start()?;
    let sqlite = |target: &Path| {
        let mut command = Command::new("sqlite3");
        command.args(["-bail", "-init", "/dev/null"]).arg(target.join("db")).uid(1234).gid(1234);
        command
    };
    let source = driver.create_with(NewVolume::by_default("source").size(16 * MIB))?;
    let target = driver.mount(&source)?;
    run(sqlite(&target).arg(
        "CREATE TABLE progress AS SELECT 0 AS transfers;
        CREATE TABLE accounts (id INTEGER PRIMARY KEY, balance, padding);
        INSERT INTO accounts SELECT value, 0, randomblob(3000) FROM generate_series(1, 500);",
    ))?;
    let (statements, input) = std::io::pipe()?;
    let _client = Process::spawn(Command::new("yes").arg(TRANSFER).stdout(input))?;
    let mut database = Process::spawn(sqlite(&target).stdin(statements).stdout(Stdio::null()))?;

    let mut progress = Vec::new();
    for number in 0..12 {
        let snapshot = driver.snapshot(&format!("copy-{number}"), &source)?;

        let restored = driver.create_with(NewVolume::by_default("restored").size(0).restoring(&snapshot))?;
        let target = driver.mount(&restored)?;
        assert_eq!(run(sqlite(&target).arg("PRAGMA integrity_check; SELECT sum(balance) FROM accounts;"))?, "ok\n0");
        progress.push(run(sqlite(&target).arg("SELECT transfers FROM progress;"))?.parse::<u64>()?);
        driver.unmount(&restored)?;
        check_filesystem(&driver.image(&restored), Kind::Reserved)?;
        driver.delete(&restored)?;
    }

    assert!(progress.is_sorted() && progress[0] < progress[11], "{progress:?}");
    assert_eq!(database.exit_status()?, None, "the database met an error");
    Ok(())
}

test_each_pool!(a_directorys_snapshot_or_clone_becomes_an_image_only_when_asked);
fn a_directorys_snapshot_or_clone_becomes_an_image_only_when_asked(sandbox: &Sandbox, disk: &Disk) -> Result<()> {
    let driver = driver_on(sandbox, disk).start()?;
    let source = filled(&driver, "source", Kind::Directory, VARIETY)?;
    let (original, snapshot) = (describe(&driver.target(&source, "pod"))?, driver.snapshot("copy", &source)?);

    for copy in [NewVolume::by_default("copy").restoring(&snapshot), NewVolume::by_default("copy").cloning(&source)] {
        let unchanged = driver.create_with(copy.clone())?;
        assert!(driver.volume_folder(&unchanged).join("data").is_dir());
        driver.delete(&unchanged)?;

        let asked = copy.parameter("type", "image");
        let image = driver.create_with(asked.clone())?;

        assert_eq!(driver.create_with(asked)?, image);
        expect_reserved(&driver, &image)?;
        check_filesystem(&driver.image(&image), Kind::Reserved)?;
        assert_eq!(describe(&driver.mount(&image)?)?, original);
        driver.unmount(&image)?;
        driver.delete(&image)?;
    }
    sandbox.expect_loop_devices(0)
}

#[test]
fn a_directory_that_has_outgrown_its_size_needs_a_larger_image() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let source = driver.create("source", Kind::Directory)?;
        write_bulk(&driver.mount(&source)?.join("bulk"), 40)?;
        let snapshot = driver.snapshot("copy", &source)?;
        let image = |name| NewVolume::new(name, Kind::Reserved);

        for copy in [image("restored").restoring(&snapshot), image("clone").cloning(&source)] {
            let refusal = driver.create_with(copy.clone()).expect_err("40 MiB do not fit in 32");

            // ResourceExhausted would send a scheduler to look for another node, where they would not fit either.
            assert!(refusal.code() == Code::OutOfRange && refusal.message().contains("larger"), "{refusal}");
            wait_until("the draft is gone", || Ok(driver.pool_entries("tmp")?.is_empty()))?;
            sandbox.expect_loop_devices(0)?;
            let larger = driver.create_with(copy.size(64 * MIB))?;
            assert_eq!(fs::metadata(driver.mount(&larger)?.join("bulk"))?.len(), 40 << 20);
            driver.unmount(&larger)?;
        }
        Ok(())
    })
}

#[test]
fn a_directory_becomes_an_image_that_is_smaller_than_its_label() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let source = driver.create_with(NewVolume::new("source", Kind::Directory).size(512 * MIB))?;
        write_bulk(&driver.mount(&source)?.join("bulk"), 1)?;

        let image = driver.create_with(NewVolume::new("image", Kind::Reserved).cloning(&source).size(16 * MIB))?;

        assert_eq!(fs::metadata(driver.pool().join("volumes").join(image.key()).join("image"))?.len(), 16 << 20);
        assert_eq!(fs::metadata(driver.mount(&image)?.join("bulk"))?.len(), 1 << 20);
        Ok(())
    })
}

#[test]
fn a_directory_does_not_become_a_raw_device() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let source = driver.create("source", Kind::Directory)?;

        driver.create_with(raw("clone").cloning(&source)).assert_fails(Code::InvalidArgument, "directory");

        assert_eq!(driver.list()?, [source.id]);
        Ok(())
    })
}
