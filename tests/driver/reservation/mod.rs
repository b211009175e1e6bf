//! The default volume, an image whose space is reserved, on real ext4, xfs and btrfs pools.

mod account;
mod copies;
mod defaults;
mod discards;
mod disks;
mod guarantee;
mod headroom;
mod upgrade;

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::Path;

use crate::harness::*;

/// Turns `fn name(&Sandbox, &Disk) -> Result<()>` into one test for each filesystem, on a new disk of 512 MiB.
macro_rules! test_each_pool {
    ($name:ident) => {
        mod $name {
            super::test_each_pool!($name on ext4, xfs, btrfs);
        }
    };
    ($name:ident on $($filesystem:ident),+) => {$(
        #[test]
        fn $filesystem() -> $crate::harness::Result<()> {
            $crate::harness::sandbox(|sandbox| {
                super::$name(sandbox, &sandbox.disk("disk", stringify!($filesystem), 512 * $crate::harness::MIB)?)
            })
        }
    )+};
}
use test_each_pool;

fn driver_on(sandbox: &Sandbox, disk: &Disk) -> DriverBuilder {
    sandbox.driver().pool(disk.path().join("pool"))
}

/// A raw volume with no parameters.
fn raw(name: &str) -> NewVolume {
    NewVolume::new(name, Kind::Block).without_parameters()
}

fn expect_reserved(driver: &Driver, volume: &Volume) -> Result<()> {
    let image = driver.image(volume);
    let (allocated, size) = (allocated_bytes(&image)?, i64::try_from(image.metadata()?.len())?);
    ensure!(size > 0 && allocated >= size, "{} has {allocated} of its {size} bytes", volume.id);
    Ok(())
}

/// Writes a new file until there is no room, and returns its length. All that was accepted must reach the disk.
fn write_until_full(path: &Path) -> Result<i64> {
    let (mut file, piece) = (File::create_new(path)?, vec![1; 64 << 10]);
    let error = loop {
        if let Err(error) = file.write_all(&piece) {
            break error;
        }
    };
    ensure!(error.kind() == ErrorKind::StorageFull, "{path:?} ended with {error}");
    file.sync_all().with_context(|| format!("sync {path:?}"))?;
    Ok(file.metadata()?.len().try_into()?)
}

/// Durably writes a file of this many MiB.
fn write_bulk(path: &Path, mebibytes: usize) -> Result<()> {
    let mut file = File::create(path)?;
    file.write_all(&vec![1; mebibytes << 20])?;
    Ok(file.sync_all()?)
}
