//! What a copy takes from its source, and what it may change.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::harness::*;
use crate::snapshots::restore;

/// All are mounted at once, although the copies carry their source's filesystem UUID.
fn copies_hold_the_data_of_their_instant_and_outlive_their_source(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let source = driver.create("source", kind)?;
    let target = driver.mount(&source)?;
    write_payload(&target, "first")?;
    let snapshot = driver.snapshot("copy", &source)?;
    assert!(snapshot.ready_to_use && snapshot.creation_time.is_some());
    assert_eq!((&snapshot.source_volume_id, snapshot.size_bytes), (&source.id, kind.small_size()));
    write_payload(&target, "second")?;
    let cloning = NewVolume::new("clone", kind).cloning(&source);
    let clone = driver.create_with(cloning.clone())?;
    assert_eq!(clone.created.content_source, cloning.request.volume_content_source);
    write_payload(&target, "third")?;

    assert_eq!(driver.snapshot("copy", &source)?, snapshot);
    let restored = restore(&driver, "restored", kind, &snapshot)?;
    expect_payload(&driver.mount(&restored)?, "first")?;
    write_payload(&driver.target(&restored, "pod"), "changed")?;
    expect_payload(&driver.mount(&clone)?, "second")?;
    expect_payload(&target, "third")?;

    driver.unmount(&source)?;
    driver.delete(&source)?;
    assert_eq!(driver.snapshot("copy", &source)?, snapshot);
    assert_eq!(driver.create_with(cloning)?, clone);
    let late = restore(&driver, "late", kind, &snapshot)?;
    driver.delete_snapshot(&snapshot)?;
    assert_eq!(restore(&driver, "late", kind, &snapshot)?, late);
    expect_payload(&driver.mount(&late)?, "first")
}
test_each_store!(copies_hold_the_data_of_their_instant_and_outlive_their_source, and Xfs, Btrfs);

fn usable_size(target: &Path) -> Result<i64> {
    if !target.is_dir() {
        return Ok(File::open(target)?.seek(SeekFrom::End(0))?.try_into()?);
    }
    let filesystem = rustix::fs::statvfs(target)?;
    Ok((filesystem.f_blocks * filesystem.f_frsize).try_into()?)
}

fn a_copy_may_be_larger_than_its_source_but_not_smaller(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let driver = sandbox.driver().start()?;
    let source = driver.create("source", kind)?;
    write_payload(&driver.mount(&source)?, "kept")?;
    let snapshot = driver.snapshot("copy", &source)?;
    let size = kind.small_size();

    for copy in [NewVolume::new("restored", kind).restoring(&snapshot), NewVolume::new("clone", kind).cloning(&source)]
    {
        driver.create_with(copy.clone().range(0, size - MIB)).assert_fails(Code::OutOfRange, "limit");
        let target = driver.mount(&driver.create_with(copy.size(3 * size))?)?;
        expect_payload(&target, "kept")?;
        assert!(usable_size(&target)? > 2 * size);
    }
    Ok(())
}
test_each_store!(a_copy_may_be_larger_than_its_source_but_not_smaller if device, and Xfs, Btrfs);

fn a_restore_keeps_owners_modes_times_links_and_holes(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let in_folder = |folder: &Path, script: &str| cmd!("sh", "-ec", format!(r#"cd "$0"; {script}"#), folder);
    let driver = sandbox.driver().start()?;
    let source = driver.create_with(NewVolume::new("source", kind).parameter("uid", "5"))?;
    let original = driver.mount(&source)?;
    let fill = "mkdir a; echo old > a/old; ln a/old hard; ln -s /etc link; mkfifo fifo; truncate -s 20M sparse
        chown -h 12:34 . a/old link; chmod 4750 a/old; setfacl -m d:u:56:rx a; touch -h -d @1000000000 . a a/old link";
    in_folder(&original, fill)?;

    let restored = driver.mount(&restore(&driver, "restored", kind, &driver.snapshot("copy", &source)?)?)?;

    let describe = r"find . -printf '%p %y %m %U:%G %n %T@ %l\n' | sort; getfacl -n a; stat -c %s,%b sparse; cat hard";
    assert_eq!(in_folder(&restored, describe)?, in_folder(&original, describe)?);
    assert_eq!(fs::metadata(restored.join("a/old"))?.mtime(), 1_000_000_000);
    Ok(())
}
test_each_store!(a_restore_keeps_owners_modes_times_links_and_holes if files);

#[test]
fn a_copy_of_a_volume_that_was_never_mounted_is_usable() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let snapshot = driver.snapshot("copy", &driver.create("source", Kind::Ext4)?)?;
        write_payload(&driver.mount(&restore(&driver, "restored", Kind::Ext4, &snapshot)?)?, "new")
    })
}

#[test]
fn a_copy_takes_the_type_and_size_of_its_source_and_an_image_cannot_become_a_directory() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let source = driver.create("source", Kind::Ext4)?;
        write_payload(&driver.mount(&source)?, "kept")?;
        let snapshot = driver.snapshot("copy", &source)?;
        let unspecified = NewVolume::by_default("restored").restoring(&snapshot).size(0);

        driver
            .create_with(unspecified.clone().parameter("type", "directory"))
            .assert_fails(Code::InvalidArgument, "image");
        restore(&driver, "restored", Kind::Xfs, &snapshot).assert_fails(Code::InvalidArgument, "ext4");

        let restored = driver.create_with(unspecified)?;
        assert_eq!(restored.created.capacity_bytes, source.created.capacity_bytes);
        expect_payload(&driver.mount(&restored)?, "kept")
    })
}

#[test]
fn a_restore_must_ask_for_the_filesystem_that_the_image_holds() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let unnamed = NewVolume::by_default("source").size(320 * MIB);
        let source = driver.create_with(unnamed)?;
        write_payload(&driver.mount(&source)?, "source")?;
        let snapshot = driver.snapshot("copy", &source)?;

        restore(&driver, "restored", Kind::Xfs, &snapshot).assert_fails(Code::InvalidArgument, "with ext4");

        let restored =
            driver.create_with(NewVolume::new("restored", Kind::Ext4).size(320 * MIB).restoring(&snapshot))?;
        expect_payload(&driver.mount(&restored)?, "source")
    })
}

#[test]
fn a_clone_of_an_image_that_was_never_staged_keeps_its_owner() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let source = driver.create_with(NewVolume::new("source", Kind::Ext4).parameter("uid", "999"))?;
        let clone = driver.create_with(NewVolume::new("clone", Kind::Ext4).cloning(&source))?;
        assert_eq!(fs::metadata(driver.mount(&clone)?)?.uid(), 999);
        Ok(())
    })
}
