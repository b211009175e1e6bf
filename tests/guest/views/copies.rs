//! A copy of a volume in use shows one instant, and its workload goes on meanwhile.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::scene::{Scene, reserved};
use super::writer::{Writer, round_in};
use crate::harness::*;

/// Holds a copy while the writer changes every counter. Returns the reply, and the rounds that the copy may show.
fn copy_under_a_writer<R: Rpc>(scene: &Scene, request: R) -> Result<(R::Response, Range<u64>)> {
    let writer = Writer::start(&scene.target)?;
    let earliest = writer.round();
    let (call, view) = scene.hold(request)?;
    // The writer may not yet have counted a round that is complete.
    let too_late = writer.round() + 2;
    writer.expect_progress()?;
    ensure!(!call.is_finished(), "the copy did not wait for its passing snapshot");
    view.resume()?;
    let reply = call.wait()?;
    assert_eq!(writer.stop()?, round_in(&scene.target)?);
    scene.expect_no_view()?;
    Ok((reply, earliest..too_late))
}

fn expect_snapshot_of_one_instant(scene: &Scene) -> Result<()> {
    let (reply, rounds) = copy_under_a_writer(scene, snapshot_request("snapshot", &scene.source))?;
    let round = scene.round_in_snapshot(&reply.snapshot.context("no snapshot")?)?;
    ensure!(rounds.contains(&round), "the snapshot shows round {round}, and was taken in {rounds:?}");
    Ok(())
}

fn expect_clone_of_one_instant(scene: &Scene) -> Result<()> {
    let kind = scene.source.kind;
    let (reply, rounds) = copy_under_a_writer(scene, reserved("clone", kind).cloning(&scene.source).request)?;
    let round = scene.round_in_volume(&Volume::with_id(&reply.volume.context("no volume")?.volume_id, kind))?;
    ensure!(rounds.contains(&round), "the clone shows round {round}, and was taken in {rounds:?}");
    Ok(())
}

fn a_snapshot_and_a_clone_show_one_instant_while_the_writer_goes_on(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let scene = Scene::new(sandbox, kind)?;
    expect_snapshot_of_one_instant(&scene)?;
    expect_clone_of_one_instant(&scene)?;
    scene.finish()
}
test_each_kind!(a_snapshot_and_a_clone_show_one_instant_while_the_writer_goes_on: Ext4, Xfs, Btrfs, Block);

/// A reserved image must not share its blocks, so it takes a passing snapshot even where a reflink would work.
fn copy_on_a_pool_with(filesystem: &str, kind: Kind) -> Result<()> {
    sandbox(|sandbox| {
        let settings = sandbox.driver().pool(sandbox.disk("disk", filesystem, GIB)?.path());
        let scene = Scene::with(sandbox, settings, reserved("source", kind))?;
        expect_snapshot_of_one_instant(&scene)?;
        scene.finish()
    })
}

#[test]
fn a_snapshot_on_an_xfs_pool_shows_one_instant() -> Result<()> {
    copy_on_a_pool_with("xfs", Kind::Ext4)
}

#[test]
fn a_snapshot_on_a_btrfs_pool_shows_one_instant() -> Result<()> {
    copy_on_a_pool_with("btrfs", Kind::Block)
}

fn the_source_is_unmounted_mounted_and_published_during_a_copy(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    let scene = Scene::new(sandbox, kind)?;
    let Scene { driver, source, target, .. } = &scene;
    let (call, view) = scene.hold(snapshot_request("snapshot", source))?;

    driver.unmount(source)?;
    driver.mount(source)?;
    let second = driver.publish_read_only(source, "second")?;
    let last = Writer::start(target)?.stop()?;
    assert_eq!(round_in(&second)?, last);
    driver.unpublish(source, &second)?;
    driver.unmount(source)?;
    view.resume()?;

    let snapshot = call.wait()?.snapshot.context("no snapshot")?;
    driver.expect_nothing_attached(sandbox)?;
    assert_eq!(scene.round_in_snapshot(&snapshot)?, 0);
    assert_eq!(round_in(&driver.mount(source)?)?, last);
    scene.finish()
}
test_each_kind!(the_source_is_unmounted_mounted_and_published_during_a_copy: Ext4, Block);

/// The node's half of an expansion can come at any time after the controller's.
#[test]
fn the_source_grows_during_a_copy() -> Result<()> {
    const SIZE: i64 = 48 * MIB;
    sandbox(|sandbox| {
        let scene = Scene::new(sandbox, Kind::Ext4)?;
        let Scene { driver, source, target, .. } = &scene;
        let old_size = visible_size(target)?;
        driver.expand(source, SIZE)?;
        let (call, view) = scene.hold(snapshot_request("snapshot", source))?;

        driver.node_expand(source, target, SIZE)?;
        Writer::start(target)?.stop()?;
        view.resume()?;

        assert!(visible_size(target)? > old_size + 12 * MIB);
        let snapshot = call.wait()?.snapshot.context("no snapshot")?;
        scene.expect_no_view()?;
        assert_eq!(scene.round_in_snapshot(&snapshot)?, 0);
        scene.finish()
    })
}

/// Backup tools freeze a volume in a hook, and the kernel may refuse to suspend a mapping under a frozen filesystem.
#[test]
fn a_volume_that_its_user_froze_is_copied_and_stays_frozen() -> Result<()> {
    sandbox(|sandbox| {
        let scene = Scene::new(sandbox, Kind::Ext4)?;
        cmd!("fsfreeze", "--freeze", scene.target)?;

        let snapshot = scene.driver.snapshot("snapshot", &scene.source);

        cmd!("fsfreeze", "--unfreeze", scene.target).context("the volume was thawed")?;
        scene.expect_no_view()?;
        assert_eq!(scene.round_in_snapshot(&snapshot?)?, 0);
        scene.finish()
    })
}

#[test]
fn a_writer_that_exhausts_the_passing_snapshot_fails_the_copy_and_sees_no_error() -> Result<()> {
    const SIZE: i64 = 64 * MIB;
    sandbox(|sandbox| {
        // There is room for the volume and its copy, but not for all of its old blocks as well.
        let settings = sandbox.driver().pool(sandbox.disk("disk", "ext4", 150 * MIB)?.path());
        let scene = Scene::with(sandbox, settings, reserved("source", Kind::Block).size(SIZE))?;
        let (call, view) = scene.hold(snapshot_request("snapshot", &scene.source))?;

        let (device, content) = (File::options().write(true).open(&scene.target)?, vec![9; SIZE as usize]);
        device.write_all_at(&content, 0)?;
        device.sync_all()?;
        drop(device);
        view.resume()?;

        call.wait().assert_fails(Code::ResourceExhausted, "could spare during its copy");
        scene.expect_no_view()?;
        assert_eq!(scene.driver.list_snapshots()?, []);
        ensure!(std::fs::read(scene.driver.image(&scene.source))? == content, "a write was lost");
        scene.finish()
    })
}
