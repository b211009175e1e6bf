//! The mark of a volume's Nomad namespace, where there are no extended attributes and names are cached.

use super::site::{Site, test_on};
use crate::harness::proto::{NodeStageVolumeRequest, NodeUnstageVolumeRequest};
use crate::harness::*;

test_on!(of_two_namespaces_that_ask_at_once_one_gets_the_volume_on_both_nodes: Nfs3, Smb);
fn of_two_namespaces_that_ask_at_once_one_gets_the_volume_on_both_nodes(site: &Site) -> Result<()> {
    let [a, b] = site.start()?;
    let volume = a.create_with(NewVolume::new("data", Kind::Directory).mode(Mode::MultiNodeMultiWriter))?;
    let path = |node: &Driver, namespace: &str| {
        let staging = format!("staging/{namespace}/data/rw-file-system-multi-node-multi-writer");
        node.kubelet().join(staging).display().to_string()
    };
    let stage = |node: &Driver, namespace| {
        node.spawn(NodeStageVolumeRequest { staging_target_path: path(node, namespace), ..node.stage_request(&volume) })
    };

    let [shop, blog] = [stage(&a, "shop"), stage(&b, "blog")].map(Pending::wait);

    let (owner, other, refusal) = if shop.is_ok() { ("shop", "blog", blog) } else { ("blog", "shop", shop) };
    refusal.assert_fails(Code::FailedPrecondition, "belongs to another namespace");
    for node in [&a, &b] {
        stage(node, other).wait().assert_fails(Code::FailedPrecondition, "belongs to another namespace");
        stage(node, owner).wait()?;
        node.call(NodeUnstageVolumeRequest {
            staging_target_path: path(node, owner),
            ..node.unstage_request(&volume)
        })?;
    }
    Ok(())
}
