//! What NFS and SMB can do for an image, and what they cannot.

use super::site::{Site, test_on};
use crate::harness::*;

test_on!(an_image_has_one_writer_and_moves: Nfs42, Nfs3);
fn an_image_has_one_writer_and_moves(site: &Site) -> Result<()> {
    let [a, b] = site.start()?;
    let (volume, target) = a.mounted("data", Kind::Ext4)?;
    b.stage(&volume).assert_fails(Code::FailedPrecondition, "on node node-a");
    let snapshot = a.snapshot("copy", &volume)?;
    write_payload(&target, "changed")?;

    a.unmount(&volume)?;

    expect_payload(&b.mount(&volume)?, "changed")?;
    let restored = b.create_with(NewVolume::new("restored", Kind::Ext4).restoring(&snapshot))?;
    expect_payload(&a.mount(&restored)?, "data")?;
    a.unmount(&restored)?;
    b.unmount(&volume)?;
    a.delete(&volume)?;
    b.expect_nothing_attached(site.sandbox)
}

test_on!(an_image_is_reserved_where_the_server_can_do_that: Nfs42, Nfs3);
fn an_image_is_reserved_where_the_server_can_do_that(site: &Site) -> Result<()> {
    let [a, b] = site.start()?;
    let by_default = NewVolume::new("data", Kind::Ext4).without_parameters().parameter("type", "image");
    if site.share.is_nfs3() {
        a.create("data", Kind::Reserved).assert_fails(Code::InvalidArgument, "fallocate");
        assert_eq!(a.pool_entries("tmp")?, [""; 0]);
        assert!(allocated_bytes(&a.image(&a.create_with(by_default)?))? < MIB);
        return Ok(());
    }
    let volume = a.create_with(by_default)?;
    let image = site.server.export.join("volumes").join(volume.key()).join("image");
    let reserved = || allocated_bytes(&image);

    write_payload(&b.mount(&volume)?, "data")?;
    assert!(reserved()? >= 32 * MIB, "{:?}", reserved());
    a.expand(&volume, 64 * MIB)?;
    assert!(reserved()? >= 64 * MIB, "{:?}", reserved());
    Ok(b.unmount(&volume)?)
}

test_on!(an_image_is_refused_with_the_cause: Smb);
fn an_image_is_refused_with_the_cause(site: &Site) -> Result<()> {
    let [a, b] = site.start()?;
    for kind in [Kind::Ext4, Kind::Block] {
        a.create("data", kind).assert_fails(Code::FailedPrecondition, "is on SMB");
    }
    assert_eq!(b.list()?, [""; 0]);
    Ok(())
}
