//! Directories on a filesystem with project quotas.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::doctor_says;
use crate::harness::*;

const BYTES: i64 = 8 * MIB;

fn disk(sandbox: &Sandbox, mkfs: &[&str], options: &str) -> Result<PathBuf> {
    let (image, folder) = (sandbox.path("disk.scratch-disk"), sandbox.folder("disk")?);
    File::create_new(&image)?.set_len(320 << 20)?;
    run(std::process::Command::new(mkfs[0]).args(&mkfs[1..]).arg("-q").arg(&image))?;
    cmd!("mount", "-o", options, image, folder).map(|_| folder)
}

/// As a container's root does, which may not pass a limit.
fn write(target: &Path, name: &str, mib: i64) -> Result<String> {
    let (file, count) = (format!("of={}", target.join(name).display()), format!("count={mib}"));
    cmd!("setpriv", "--bounding-set=-sys_resource", "dd", "if=/dev/urandom", "bs=1M", "conv=fsync", file, count)
}

fn a_directory_keeps_to_its_size(sandbox: &Sandbox, mkfs: &[&str]) -> Result<()> {
    let driver = sandbox.driver().pool(disk(sandbox, mkfs, "loop,prjquota")?.join("pool")).start()?;
    let volume = driver.create_with(NewVolume::new("data", Kind::Directory).size(BYTES))?;
    let target = driver.mount(&volume)?;
    assert_eq!(doctor_says(&driver, "pool.quotas")?, "ok");

    write(&target, "fits", 6)?;
    let clone =
        driver.mount(&driver.create_with(NewVolume::new("clone", Kind::Directory).size(BYTES).cloning(&volume))?)?;
    for full in [&target, &clone] {
        assert_eq!(visible_size(full)?, BYTES);
        write(full, "more", 4).expect_err("it is past the limit");
    }

    driver.expand(&volume, 2 * BYTES)?;
    assert_eq!(visible_size(&target)?, 2 * BYTES);
    write(&target, "more", 4).map(drop)
}

#[test]
fn a_directory_keeps_to_its_size_on_xfs() -> Result<()> {
    sandbox(|sandbox| a_directory_keeps_to_its_size(sandbox, &["mkfs.xfs"]))
}

#[test]
fn a_directory_keeps_to_its_size_on_ext4() -> Result<()> {
    sandbox(|sandbox| a_directory_keeps_to_its_size(sandbox, &["mkfs.ext4", "-O", "project,quota"]))
}

#[test]
fn no_limit_is_claimed_where_usage_is_only_counted() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().pool(disk(sandbox, &["mkfs.ext4", "-O", "project,quota"], "loop")?).start()?;
        let target = driver.mount(&driver.create_with(NewVolume::new("data", Kind::Directory).size(BYTES))?)?;

        assert_eq!(doctor_says(&driver, "pool.quotas")?, "skipped");
        write(&target, "large", 12).map(drop)
    })
}
