//! Every release opens a pool of format 1, as `tests/fixtures/pool-format-1.tar.gz` holds it. Never remake that file.

use std::path::Path;

use crate::harness::*;

const ARCHIVE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/pool-format-1.tar.gz");

pub fn unpack_pool(folder: &Path) -> Result<()> {
    cmd!("tar", "--extract", "--numeric-owner", "--file", ARCHIVE, "--directory", folder).map(drop)
}

/// Each volume in the archive was made by this request. It holds the payload `current`, and has a snapshot of the same
/// name that holds `earlier`.
pub fn request(name: &str, kind: Kind) -> NewVolume {
    let volume = NewVolume::new(name, kind).size(8 * MIB);
    if kind == Kind::Block { volume } else { volume.parameter("uid", "1000").parameter("mode", "0750") }
}

fn a_pool_of_format_1_opens_whole(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let pool = sandbox.folder("pool")?;
    unpack_pool(&pool)?;
    let driver = sandbox.driver().pool(pool).start()?;
    let (volumes, snapshots) = (driver.list()?, driver.list_snapshots()?);
    assert_eq!((volumes.len(), snapshots.len()), (3, 3));

    // Names still lead to the same ids, or a retry would make a twin.
    let name = format!("{kind:?}");
    let volume = driver.create_with(request(&name, kind))?;
    let snapshot = driver.snapshot(&name, &volume)?;
    assert!(volumes.contains(&volume.id) && snapshots.contains(&snapshot));
    assert_eq!(volume.created.capacity_bytes, 8 * MIB);

    let target = driver.mount(&volume)?;
    expect_payload(&target, "current")?;
    if kind != Kind::Block {
        assert_eq!(cmd!("stat", "--format=%u %a", target)?, "1000 750");
    }
    let restored = driver.create_with(request("restored", kind).restoring(&snapshot))?;
    expect_payload(&driver.mount(&restored)?, "earlier")?;

    driver.unmount(&volume)?;
    driver.expand(&volume, 16 * MIB)?;
    expect_payload(&driver.mount(&volume)?, "current")
}
test_each_kind!(a_pool_of_format_1_opens_whole: Directory, Ext4, Block);
