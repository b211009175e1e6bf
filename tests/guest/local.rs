//! The `local` backend on Debian's kernel, which is older than most and lets a mounted ext4 grow.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use crate::harness::*;

fn a_mounted_image_grows(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (volume, target) = driver.mounted("data", kind)?;

    driver.expand(&volume, GIB)?;
    assert_eq!(driver.node_expand(&volume, &target, GIB)?.capacity_bytes, GIB);

    assert!(visible_size(&target)? > GIB / 10 * 9);
    assert_eq!(allocated_bytes(&driver.image(&volume))? >= GIB, kind.is_reserved());
    expect_payload(&target, "data")?;
    driver.unmount(&volume)?;
    driver.expect_nothing_attached(sandbox)?;
    check_filesystem(&driver.image(&volume), kind)
}
test_each_kind!(a_mounted_image_grows: Ext4, Reserved, Xfs, Btrfs);

fn a_restore_mounts_beside_its_source(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let (source, source_target) = driver.mounted("source", kind)?;
    let snapshot = driver.snapshot("snapshot", &source)?;
    let restored = driver.create_with(NewVolume::new("restored", kind).restoring(&snapshot))?;

    let restored_target = driver.mount(&restored)?;

    expect_payload(&restored_target, "source")?;
    write_payload(&restored_target, "changed")?;
    expect_payload(&source_target, "source")?;
    for volume in [&source, &restored] {
        driver.unmount(volume)?;
        driver.delete(volume)?;
    }
    driver.expect_nothing_attached(sandbox)
}
test_each_kind!(a_restore_mounts_beside_its_source: Directory, Xfs, Btrfs);

/// This kernel cannot be asked about one mount, so the driver goes by the whole table.
#[test]
fn a_mounted_directory_is_neither_deleted_nor_mounted_twice() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (volume, target) = driver.mounted("data", Kind::Directory)?;

        assert_eq!(driver.mount(&volume)?, target);
        driver.delete(&volume).assert_fails(Code::FailedPrecondition, "still in use");

        assert_eq!(mounts_at(&target)?.len(), 1);
        driver.unmount(&volume)?;
        Ok(driver.delete(&volume)?)
    })
}

/// This kernel leaves the filesystem mounted `rw`.
#[test]
fn an_ext4_whose_journal_was_aborted_is_abnormal_until_its_next_stage() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "tmpfs", 40 * MIB)?;
        let driver = sandbox.driver().pool(disk.path().join("pool")).start()?;
        let (volume, target) = driver.mounted("data", Kind::Ext4)?;
        let condition = || driver.stats(&volume, &target)?.volume_condition.context("no condition");
        let filler = disk.path().join("filler");
        fs::write(&filler, vec![1; 40 << 20]).expect_err("the disk is too small");

        let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ReadOnlyFilesystem;
        let create = |index: u32| File::create(target.join(index.to_string()))?.sync_all();
        ensure!((0..1000).any(|index| create(index).is_err_and(is_refused)), "the journal was not aborted");
        fs::remove_file(filler)?;

        wait_until("the volume is abnormal", || Ok(condition()?.abnormal))?;
        let report = Command::new(STOWAGE).args(["doctor", "--endpoint"]).arg(driver.socket()).output()?;
        let text = String::from_utf8_lossy(&report.stdout);
        assert!(!report.status.success() && text.contains("has met errors"), "{text}");
        driver.unmount(&volume)?;
        expect_payload(&driver.mount(&volume)?, "data")?;
        assert!(!condition()?.abnormal);
        Ok(())
    })
}

fn copy_sparsely(from: &Path, to: &Path) -> Result<()> {
    let (from, to) = (File::open(from)?, File::options().write(true).open(to)?);
    let (mut piece, zeros) = (vec![0; 1 << 20], vec![0; 1 << 20]);
    for offset in (0..from.metadata()?.len()).step_by(piece.len()) {
        from.read_exact_at(&mut piece, offset)?;
        if piece != zeros {
            to.write_all_at(&piece, offset)?;
        }
    }
    Ok(())
}

#[test]
fn the_copy_of_a_crashed_btrfs_mounts_beside_its_source() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (live, target) = driver.mounted("live", Kind::Btrfs)?;
        cmd!("sync", "-f", target)?;
        write_payload(&target, "logged")?;
        // A copy of the mounted image is what a crash would leave.
        let crashed = driver.create("crashed", Kind::Btrfs)?;
        copy_sparsely(&driver.image(&live), &driver.image(&crashed))?;
        let superblock = cmd!("btrfs", "inspect-internal", "dump-super", driver.image(&crashed))?;
        ensure!(!superblock.lines().any(|line| line.split_whitespace().eq(["log_root", "0"])), "it has no log");

        let copy = driver.create_with(NewVolume::new("copy", Kind::Btrfs).cloning(&crashed))?;

        expect_payload(&driver.mount(&copy)?, "logged")?;
        write_payload(&driver.target(&copy, "pod"), "changed")?;
        expect_payload(&target, "logged")?;
        driver.unmount(&copy)?;
        check_filesystem(&driver.image(&copy), Kind::Btrfs)
    })
}
