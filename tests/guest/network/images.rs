//! What NFS and SMB can do for an image, and what they cannot.

use std::os::unix::fs::MetadataExt;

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

test_on!(a_preallocated_image_is_reserved_or_refused_with_the_cause: Nfs42, Nfs3);
fn a_preallocated_image_is_reserved_or_refused_with_the_cause(site: &Site) -> Result<()> {
    let [a, b] = site.start()?;
    let created = a.create_with(NewVolume::new("data", Kind::Ext4).parameter("preallocate", "true"));
    if site.share.is_nfs3() {
        created.assert_fails(Code::InvalidArgument, "fallocate");
        assert_eq!(a.pool_entries("tmp")?, [""; 0]);
        return Ok(());
    }
    let volume = created?;
    let image = site.server.export.join("volumes").join(volume.key()).join("image");
    let reserved = || anyhow::Ok(image.metadata()?.blocks() as i64 * 512);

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
