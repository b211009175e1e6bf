//! No kill during a copy leaves a workload suspended or frozen, or loses what it wrote.

use std::time::Instant;

use super::scene::{Scene, stop_when};
use super::writer::{Writer, round_in};
use crate::harness::*;

const SEEDED_KILLS: usize = 2;

#[derive(Clone, Copy, PartialEq)]
enum Victims {
    Driver,
    /// As when the driver's container is killed.
    DriverAndGuardian,
}

/// Kills a stopped driver, starts another, and checks that the writer runs as soon as it should.
fn kill_and_recover(scene: &mut Scene, writer: &Writer, victims: Victims) -> Result<()> {
    let mapping = scene.mapping()?;
    let was_suspended = mapping.is_suspended();
    if victims == Victims::Driver {
        scene.driver.kill()?;
        writer.expect_progress().context("with no driver")?;
    } else {
        scene.driver.kill_with_guardian()?;
        assert_eq!(mapping.is_suspended(), was_suspended, "a guardian survived");
    }
    scene.driver.restart()?;
    writer.expect_progress().context("after the restart")?;
    scene.expect_no_view()
}

fn kills_during_copies(mut scene: Scene, victims: Victims, seed: u64) -> Result<()> {
    let (writer, mapping) = (Writer::start(&scene.target)?, scene.mapping()?);
    let (request, mut random) = (snapshot_request("snapshot", &scene.source), fastrand::Rng::with_seed(seed));
    let forget = |driver: &Driver| driver.list_snapshots()?.iter().try_for_each(|it| driver.delete_snapshot(it));
    let start = Instant::now();
    scene.driver.call(request.clone())?;
    let whole_copy = start.elapsed();

    for kill in 1..=SEEDED_KILLS {
        forget(&scene.driver)?;
        let _call = scene.driver.spawn(request.clone());
        std::thread::sleep(whole_copy.mul_f64(random.f64()));
        scene.driver.pause()?;
        kill_and_recover(&mut scene, &writer, victims).with_context(|| format!("kill {kill} of seed {seed}"))?;
    }
    // The pause is too short for chance to find it.
    wait_until("the driver is stopped with the volume suspended", || {
        forget(&scene.driver)?;
        stop_when(&scene.driver, &scene.driver.spawn(request.clone()), || mapping.is_suspended())
    })?;
    kill_and_recover(&mut scene, &writer, victims).context("the kill in the pause")?;

    let earliest = writer.round();
    let snapshot = scene.driver.snapshot("last", &scene.source)?;
    let last = writer.stop()?;
    assert!((earliest..=last).contains(&scene.round_in_snapshot(&snapshot)?));
    forget(&scene.driver)?;
    scene.driver.unmount(&scene.source)?;
    assert_eq!(round_in(&scene.driver.mount(&scene.source)?)?, last);
    scene.finish()
}

fn a_driver_that_dies_alone_leaves_its_workload_running(sandbox: &Sandbox, kind: Kind) -> Result<()> {
    kills_during_copies(Scene::new(sandbox, kind)?, Victims::Driver, 1)
}
test_each_kind!(a_driver_that_dies_alone_leaves_its_workload_running: Ext4);

fn a_workload_runs_again_when_a_driver_that_died_with_its_guardian_restarts(
    sandbox: &Sandbox,
    kind: Kind,
) -> Result<()> {
    // The mapping of a sparse volume must also turn linear again.
    let scene = if kind.has_files() { Scene::new(sandbox, kind) } else { Scene::sparse(sandbox, kind) }?;
    kills_during_copies(scene, Victims::DriverAndGuardian, 2)
}
test_each_kind!(a_workload_runs_again_when_a_driver_that_died_with_its_guardian_restarts: Ext4, Block);
