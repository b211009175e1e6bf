//! An orchestrator repeats a create across the upgrade that changed the defaults.

use super::*;
use crate::format1::unpack_pool;

test_each_kind!(a_create_finds_the_volume_that_the_old_defaults_made: Directory, Ext4, Block);
fn a_create_finds_the_volume_that_the_old_defaults_made(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let pool = sandbox.folder("pool")?;
    unpack_pool(&pool)?;
    let driver = sandbox.driver().pool(pool).start()?;
    let before = driver.list()?;
    let bare = NewVolume::new(&format!("{kind:?}"), kind).without_parameters().size(8 * MIB);
    let owned = bare.clone().parameter("uid", "1000").parameter("mode", "0750");
    let request = match kind {
        Kind::Block => bare,
        Kind::Directory => owned,
        _ => owned.parameter("type", "image"),
    };

    let volume = driver.create_with(request.clone())?;

    assert!(before.contains(&volume.id) && driver.list()? == before);
    expect_payload(&driver.mount(&volume)?, "current")?;
    driver.create_with(request.parameter("preallocate", "true")).assert_fails(Code::AlreadyExists, "");
    // It goes on as it was: a directory, or an image that is sparse.
    driver.expand(&volume, 64 * MIB)?;
    assert!(allocated_bytes(&driver.content(&volume))? < 16 * MIB);
    Ok(())
}

/// Kubernetes' own provisioner names ext4 whether or not the class does.
#[test]
fn a_create_that_names_ext4_finds_the_directory_that_it_made_before() -> Result<()> {
    sandbox(|sandbox| {
        let pool = sandbox.folder("pool")?;
        unpack_pool(&pool)?;
        let driver = sandbox.driver().pool(pool).start()?;
        let request = NewVolume::new("Directory", Kind::Ext4).without_parameters().size(8 * MIB);

        let volume = driver.create_with(request.parameter("uid", "1000").parameter("mode", "0750"))?;

        expect_payload(&driver.mount(&volume)?, "current")
    })
}
