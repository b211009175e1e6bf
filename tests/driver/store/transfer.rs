//! Exports and imports.

use std::fs;

use serde_json::json;

use crate::commands::transfer::*;
use crate::commands::{Outcome, stowage};
use crate::harness::*;

test_each_store!(files_come_back_with_all_that_a_workload_can_see_of_them if files, and Xfs, Btrfs);
fn files_come_back_with_all_that_a_workload_can_see_of_them(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let (driver, archive) = (sandbox.driver().start()?, sandbox.path("data.tar"));
    let source = filled(&driver, "data", kind, VARIETY)?;
    let original = describe(&driver.target(&source, "pod"))?;
    driver.unmount(&source)?;

    let exported = export(&driver, " data\n", &archive).args(["--format", "Files"]).json()?;
    let imported = import(&driver, "copy\r\n", &archive).args(kind.is_thin().then_some("-ppool=lvm")).json()?;

    let (sum, bytes) = (&cmd!("sha256sum", archive)?[..64], archive.metadata()?.len());
    let expected = json!({ "id": source.id, "format": "files", "torn": false, "archive_bytes": bytes, "sha256": sum });
    assert_eq!(exported, expected);
    let (copy, form) = (volume_of(&imported, kind)?, kind.store());
    let expected = json!({
        "id": copy.id, "name": "copy", "type": form, "size_bytes": kind.small_size(), "archive_bytes": bytes, "sha256": sum
    });
    assert_eq!(imported, expected);
    assert!(bytes < 1 << 20, "holes took up {bytes} bytes");
    expect_volumes(sandbox, &driver, 2)?;
    if kind.has_device() && Variant::current() == Variant::Plain {
        check_filesystem(&driver.image(&copy), kind)?;
    }
    assert_eq!(describe(&driver.mount(&copy)?)?, original);
    Ok(())
}

test_each_store!(the_snapshot_of_a_mounted_volume_comes_back_beside_it, and Btrfs);
fn the_snapshot_of_a_mounted_volume_comes_back_beside_it(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (source, target) = driver.mounted("data", kind)?;
    driver.snapshot("nightly", &source)?;
    write_payload(&target, "later")?;

    let mut exporting = stowage(&driver, ["snapshot", "export", "nightly"]);
    let report = pipe(&mut exporting, stowage(&driver, ["volume", "import", "copy"]).args(["--size", "400 mib"]))?;

    let copy = driver.mount(&volume_of(&report, kind)?)?;
    expect_payload(&copy, "data")?;
    assert!(visible_size(&copy)? > 300 * MIB);
    expect_payload(&target, "later")
}

test_each_store!(an_export_that_is_cut_or_changed_is_refused if files);
fn an_export_that_is_cut_or_changed_is_refused(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let (driver, archive, bad) = (sandbox.driver().start()?, sandbox.path("good.tar"), sandbox.path("bad.tar"));
    driver.unmount(&driver.mounted("data", kind)?.0)?;
    export(&driver, "data", &archive).text()?;
    let good = fs::read(archive)?;
    let replace = |old: &[u8], new: &[u8]| -> Result<Vec<u8>> {
        let at = good.windows(old.len()).position(|window| window == old).context("not in the archive")?;
        Ok([&good[..at], new, &good[at + old.len()..]].concat())
    };

    for (bytes, code, fragment) in [
        (good[..good.len() / 2].to_vec(), 1, "cut short"),
        (good[..good.len() - 512].to_vec(), 1, "cut short"),
        (replace(b"data 77\n", b"data 78\n")?, 1, "checksum does not match"),
        ([&good[..], &good].concat(), 1, "data follows its end"),
        (replace(br#""version":1"#, br#""version":2"#)?, 4, "upgrade stowage"),
    ] {
        fs::write(&bad, bytes)?;
        import(&driver, "copy", &bad).assert_exits(code, fragment);
    }
    expect_volumes(sandbox, &driver, 1)
}

test_each_store!(an_import_that_is_interrupted_leaves_nothing_and_can_be_repeated if files);
fn an_import_that_is_interrupted_leaves_nothing_and_can_be_repeated(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let (mut driver, archive) = (sandbox.driver().start()?, bulky_tar(sandbox)?);
    let drafts = if kind.is_thin() { "pools/lvm/tmp" } else { "tmp" };
    let start = |driver: &Driver| -> Result<Paused> {
        let class = kind.parameters().into_iter().flat_map(|(name, value)| ["-p".into(), format!("{name}={value}")]);
        let paused = Paused::import(import(driver, "data", "-").arg("--size=32MiB").args(class), &archive)?;
        assert_eq!((driver.pool_entries(drafts)?.len(), driver.list()?.len()), (1, 0));
        Ok(paused)
    };

    start(&driver)?.kill()?;
    expect_volumes(sandbox, &driver, 0)?;

    let paused = start(&driver)?;
    driver.restart()?;
    paused.expect_exit(5, "stopped answering")?;
    expect_volumes(sandbox, &driver, 0)?;

    let paused = start(&driver)?;
    assert!(driver.terminate()?.success());
    assert_eq!(driver.pool_entries(drafts)?, [""; 0]);
    paused.expect_exit(5, "shutting down")?;

    driver.restart()?;
    start(&driver)?.expect_exit(0, "")?;
    let volume = Volume::with_id(&driver.list()?[0], kind);
    assert_eq!(describe(&driver.mount(&volume)?)?, describe(&sandbox.path("source"))?);
    Ok(())
}

test_each_store!(a_workload_starts_during_an_export_and_its_write_spoils_the_archive if files);
fn a_workload_starts_during_an_export_and_its_write_spoils_the_archive(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let (driver, archive) = (sandbox.driver().start()?, sandbox.path("torn.tar"));
    let volume = filled(&driver, "data", kind, BULK)?;
    driver.unmount(&volume)?;
    let strict = Paused::export(&mut export(&driver, "data", "-"))?;
    let lenient = Paused::export(export(&driver, "data", "-").arg("--allow-torn"))?;

    shell(&driver.mount(&volume)?, "echo changed | dd of=bulk conv=notrunc,fsync status=none")?;

    fs::write(&archive, strict.expect_exit(4, "export a snapshot")?)?;
    import(&driver, "copy", &archive).assert_exits(1, "cut short");
    fs::write(&archive, lenient.expect_exit(0, "TORN")?)?;
    import(&driver, "copy", &archive).text().map(drop)
}
