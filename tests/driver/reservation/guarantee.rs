//! Whatever has happened to a reserved volume and to its pool, each of its blocks can be written.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::*;
use crate::pools::take_all_bytes;

const BLOCK: usize = 4096;
const BLOCKS_PER_STRIPE: usize = 16;

/// The files or the device that hold all of a volume's room.
fn places(target: &Path) -> Vec<PathBuf> {
    if target.is_dir() { vec![target.join("bulk"), target.join("rest")] } else { vec![target.into()] }
}

/// Takes all of the volume's room, and writes each block twice. The first round writes the even stripes ahead of the
/// odd ones, which splits the image into hundreds of extents.
fn overwrite(target: &Path, disk: &Disk) -> Result<()> {
    if target.is_dir() {
        let written = write_until_full(&target.join("rest"))?;
        ensure!(written > visible_size(target)? / 3, "only {written} bytes fit");
    }
    for place in places(target) {
        let (file, blocks) =
            (File::options().write(true).open(&place)?, usize::try_from(visible_size(&place)?)? / BLOCK);
        for (first, step, byte) in [(0, 2, 2), (1, 2, 2), (0, 1, 3)] {
            take_all_bytes(&disk.path().join("filler"))?;
            for block in (0..blocks).filter(|block| block / BLOCKS_PER_STRIPE % step == first) {
                file.write_all_at(&[byte; BLOCK], (block * BLOCK) as u64)?;
            }
            file.sync_all().with_context(|| format!("sync every {step} stripes from {first} of {place:?}"))?;
        }
    }
    Ok(())
}

/// Mounts the volume anew, so that nothing comes from its cache.
fn expect_overwritten(driver: &Driver, volume: &Volume) -> Result<()> {
    driver.unmount(volume)?;
    for place in places(&driver.mount(volume)?) {
        let bytes = fs::read(&place)?;
        let lost = bytes.chunks_exact(BLOCK).filter(|block| *block != [3; BLOCK]).count();
        ensure!(!bytes.is_empty() && lost == 0, "{place:?} has lost {lost} blocks");
    }
    Ok(())
}

/// A workload may try any of these. Whether the device refuses or ignores them, they must free nothing.
fn try_to_discard(target: &Path) {
    if target.is_dir() {
        let _ = cmd!("fstrim", target);
    } else {
        let _ = cmd!("blkdiscard", "--force", "--offset=8M", "--length=4M", target);
        let _ = cmd!("blkdiscard", "--force", "--zeroout", "--offset=12M", "--length=4M", target);
        let _ = cmd!("fallocate", "--punch-hole", "--offset=16M", "--length=4M", target);
    }
}

fn outlast_everything(sandbox: &Sandbox, disk: &Disk, new: fn(&str) -> NewVolume) -> Result<()> {
    let driver = driver_on(sandbox, disk).start()?;
    let source = driver.create_with(new("source").size(24 * MIB))?;
    write_bulk(&places(&driver.mount(&source)?)[0], 8)?;
    driver.unmount(&source)?;
    let idle = driver.snapshot("idle", &source)?;
    driver.expand(&source, 32 * MIB)?;
    driver.mount(&source)?;
    let mounted = driver.snapshot("mounted", &source)?;
    let volumes = [
        driver.create_with(new("clone").cloning(&source))?,
        driver.create_with(new("restored").restoring(&mounted))?,
        driver.create_with(new("larger").restoring(&idle).size(40 * MIB))?,
        source,
    ];
    // A sparse copy is the kind that would like to share its source's blocks.
    driver.create_with(new("sparse").parameter("preallocate", "false").cloning(&volumes[0]))?;
    let targets = volumes.iter().map(|volume| driver.mount(volume)).collect::<Reply<Vec<_>>>()?;
    targets.iter().for_each(|target| try_to_discard(target));

    let hog = driver.mount(&driver.create("hog", Kind::Directory)?)?;
    take_all_bytes(&hog.join("filler"))?;

    for (volume, target) in volumes.iter().zip(&targets) {
        expect_reserved(&driver, volume)?;
        overwrite(target, disk).with_context(|| format!("{:?}", volume.created))?;
    }
    volumes.iter().try_for_each(|volume| expect_overwritten(&driver, volume))
}

test_each_pool!(a_filesystem_can_be_overwritten_on_a_full_pool_after_copies_growth_and_trims);
fn a_filesystem_can_be_overwritten_on_a_full_pool_after_copies_growth_and_trims(
    sandbox: &Sandbox,
    disk: &Disk,
) -> Result<()> {
    outlast_everything(sandbox, disk, NewVolume::by_default)
}

test_each_pool!(a_raw_device_can_be_overwritten_on_a_full_pool_after_copies_growth_and_discards);
fn a_raw_device_can_be_overwritten_on_a_full_pool_after_copies_growth_and_discards(
    sandbox: &Sandbox,
    disk: &Disk,
) -> Result<()> {
    outlast_everything(sandbox, disk, raw)
}

test_each_pool!(a_device_that_grew_while_in_use_has_its_new_blocks_too);
fn a_device_that_grew_while_in_use_has_its_new_blocks_too(sandbox: &Sandbox, disk: &Disk) -> Result<()> {
    let driver = driver_on(sandbox, disk).start()?;
    let volume = driver.create_with(raw("data").size(8 * MIB))?;
    let target = driver.mount(&volume)?;

    driver.expand(&volume, 32 * MIB)?;
    driver.node_expand(&volume, &target, 32 * MIB)?;

    assert_eq!(visible_size(&target)?, 32 * MIB);
    try_to_discard(&target);
    overwrite(&target, disk)?;
    expect_overwritten(&driver, &volume)
}

test_each_pool!(a_volume_is_formatted_and_filled_after_another_program_has_filled_the_pool);
fn a_volume_is_formatted_and_filled_after_another_program_has_filled_the_pool(
    sandbox: &Sandbox,
    disk: &Disk,
) -> Result<()> {
    let driver = driver_on(sandbox, disk).start()?;
    let volume = driver.create_with(NewVolume::by_default("data"))?;

    take_all_bytes(&disk.path().join("filler"))?;

    let target = driver.mount(&volume)?;
    write_bulk(&target.join("bulk"), 8)?;
    overwrite(&target, disk)?;
    expect_overwritten(&driver, &volume)
}
