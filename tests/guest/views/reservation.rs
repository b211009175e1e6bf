//! A mapping passes on nothing that would give a reserved volume's blocks away.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate};

use super::scene::{Scene, reserved};
use crate::harness::*;

/// Writes until there is no space, and returns how much is then safely on the disk.
fn fill_up(path: &Path) -> Result<i64> {
    let (mut file, mut written) = (File::options().write(true).create(true).truncate(false).open(path)?, 0);
    let piece = vec![7; 1 << 20];
    loop {
        match file.write(&piece) {
            Ok(bytes) => written += bytes as i64,
            Err(error) if error.kind() == io::ErrorKind::StorageFull => return Ok(file.sync_all().and(Ok(written))?),
            Err(error) => return Err(error.into()),
        }
    }
}

fn a_reserved_volume_refuses_discards_and_is_overwritten_in_a_full_pool(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let disk = sandbox.disk("disk", "ext4", 64 * MIB)?;
    let scene = Scene::with(sandbox, sandbox.driver().pool(disk.path().join("pool")), reserved("source", kind))?;
    let (target, size) = (&scene.target, kind.small_size());
    scene.mapping()?;

    let discarded = if kind.has_files() { cmd!("fstrim", target) } else { cmd!("blkdiscard", target) };

    let refusal = discarded.expect_err("the volume took a discard").to_string();
    assert!(refusal.contains("not supported"), "{refusal}");
    if !kind.has_files() {
        // This asks the device for zeros, which a loop device would make by punching a hole in the image.
        let device = File::options().write(true).open(target)?;
        let _ = fallocate(device, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, size as u64);
    }
    assert!(allocated_bytes(&scene.driver.image(&scene.source))? >= size);
    fill_up(&disk.path().join("filler"))?;
    let (path, least) = if kind.has_files() { (target.join("data"), size / 3 * 2) } else { (target.clone(), size) };
    assert!(fill_up(&path)? >= least);
    fs::remove_file(disk.path().join("filler"))?;
    scene.finish()
}
test_each_kind!(a_reserved_volume_refuses_discards_and_is_overwritten_in_a_full_pool: Ext4, Block);

/// The kernel keeps a loop device's limits after it is detached, and a mapping takes no discards during a copy.
#[test]
fn a_sparse_volume_gives_space_back_after_a_reserved_one_and_after_a_copy() -> Result<()> {
    sandbox(|sandbox| {
        Scene::new(sandbox, Kind::Block)?.finish()?;
        let scene = Scene::sparse(sandbox, Kind::Block)?;
        scene.driver.delete_snapshot(&scene.driver.snapshot("snapshot", &scene.source)?)?;
        scene.expect_no_view()?;

        cmd!("blkdiscard", scene.target)?;

        assert!(allocated_bytes(&scene.driver.image(&scene.source))? < MIB);
        scene.finish()
    })
}
