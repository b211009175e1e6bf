//! Clones and restores on another node than their source's.

use super::*;
use crate::peers::cluster::{self, owner, three, three_and_a_controller};

test_each_store!(a_copy_is_made_on_the_node_that_the_request_names);
fn a_copy_is_made_on_the_node_that_the_request_names(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let ([mut a, b, c], controller) = three_and_a_controller(sandbox)?;
    let (volume, target) = mounted_on(&controller, &a, "data", kind)?;
    let snapshot = controller.snapshot("before", &volume)?;
    write_payload(&target, "later")?;
    let clone = NewVolume::new("clone", kind).size(48 * MIB).cloning(&volume).requisite(&["node-b"]);

    let cloned = controller.create_with(clone.clone())?;
    let restored =
        controller.create_with(NewVolume::new("restored", kind).restoring(&snapshot).preferred(&["node-c"]))?;

    assert_eq!((owner(&cloned), owner(&restored), cloned.created.capacity_bytes), ("node-b", "node-c", 48 * MIB));
    expect_on(&b, &cloned, "later")?;
    expect_on(&c, &restored, "data")?;
    expect_empty([&a, &b, &c], IN_TRANSIT)?;
    assert_eq!(a.pool_entries("snapshots")?.len(), 1);
    a.kill()?;
    assert_eq!(controller.create_with(clone)?, cloned);
    Ok(())
}

#[test]
fn a_directory_becomes_an_image_on_another_node_and_a_bad_request_leaves_nothing() -> Result<()> {
    sandbox(|sandbox| {
        let [a, b, _c] = three(sandbox)?;
        let (directory, image) = (filled_on(&a, &a, "files", Kind::Directory)?, filled_on(&a, &a, "disk", Kind::Ext4)?);
        let copy = |name, kind, source| NewVolume::new(name, kind).cloning(source).requisite(&["node-b"]);

        expect_on(&b, &a.create_with(copy("image", Kind::Reserved, &directory))?, "files")?;

        a.create_with(copy("bad", Kind::Directory, &image))
            .assert_fails(Code::InvalidArgument, "the source is an image");
        a.delete(&directory)?;
        a.create_with(copy("bad", Kind::Directory, &directory)).assert_fails(Code::NotFound, "does not exist");
        expect_empty([&a, &b], IN_TRANSIT)
    })
}

#[test]
fn a_copy_passes_over_a_preferred_node_that_has_no_room() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "ext4", 16 * MIB)?;
        let (a, _b) =
            (cluster::node(sandbox, 0)?.start()?, cluster::node(sandbox, 1)?.pool(disk.path().join("pool")).start()?);
        let volume = filled_on(&a, &a, "data", Kind::Reserved)?;

        let clone = a.create_with(NewVolume::new("clone", Kind::Reserved).cloning(&volume).preferred(&["node-b"]))?;

        assert_eq!(owner(&clone), "node-a");
        Ok(())
    })
}

#[test]
fn a_copy_by_hand_stays_beside_its_source_unless_a_node_is_named() -> Result<()> {
    sandbox(|sandbox| {
        let [a, b, _c] = three(sandbox)?;
        filled_on(&a, &a, "data", Kind::Directory)?;
        let clone = |name| stowage(&b, ["volume", "create", name, "--from-volume", "data"]);

        assert_eq!(clone("near").json()?["nodes"][0], "node-a");
        assert_eq!(clone("far").args(["--node", "node-c"]).json()?["nodes"][0], "node-c");
        Ok(())
    })
}
