//! csi-sanity, with the controller on one node and the mounts on the other.

use super::site::{Site, test_on};
use crate::harness::*;

fn passes(site: &Site, kind: Kind) -> Result<()> {
    let [a, b] = site.start()?;
    csi_sanity(&a, &b, kind)?;
    b.expect_nothing_attached(site.sandbox)
}

test_on!(csi_sanity_passes_for_directories: Nfs42, Nfs3, Smb);
fn csi_sanity_passes_for_directories(site: &Site) -> Result<()> {
    passes(site, Kind::Directory)
}

test_on!(csi_sanity_passes_for_images: Nfs42, Nfs3);
fn csi_sanity_passes_for_images(site: &Site) -> Result<()> {
    passes(site, Kind::Ext4)
}
