//! Reserving an image's space.

use crate::harness::*;

/// Like NFS 3, ext3 has no `fallocate`.
#[test]
fn a_pool_that_cannot_reserve_space_says_so() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().pool(sandbox.disk("disk", "ext3", 64 * MIB)?.path()).start()?;

        let reply = driver.create_with(NewVolume::new("data", Kind::Ext4).parameter("preallocate", "true"));

        reply.assert_fails(Code::InvalidArgument, "no fallocate");
        assert!(driver.list()?.is_empty() && driver.pool_entries("tmp")?.is_empty());
        driver.use_once("data", Kind::Ext4)
    })
}

#[test]
fn the_default_volume_is_a_sparse_image_on_a_pool_that_cannot_reserve_space() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().pool(sandbox.disk("disk", "ext3", 64 * MIB)?.path()).start()?;

        let volume = driver.create_with(NewVolume::by_default("data"))?;

        assert!(allocated_bytes(&driver.image(&volume))? < 16 * MIB);
        assert_eq!(driver.create_with(NewVolume::by_default("data"))?, volume);
        write_payload(&driver.mount(&volume)?, "data")
    })
}
