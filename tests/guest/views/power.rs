//! The power cuts of `tests/driver/crash`, with each image behind a mapping.

#[allow(clippy::duplicate_mod, reason = "the workload keeps its own to itself")]
#[path = "../../driver/crash/workload/power.rs"]
mod supply;

use std::time::Duration;

use super::devices::Mapping;
use super::scene::{Scene, reserved};
use super::writer::{Writer, round_in};
use crate::harness::*;
use crate::workload;

/// Long enough for a few calls of each tenant in the emulator.
const LONGEST_LIFE: Duration = Duration::from_secs(4);

#[test]
fn what_was_acknowledged_survives_power_cuts_at_random_instants() -> Result<()> {
    sandbox(|sandbox| {
        let counts = workload::run_with_power_cuts_within(LONGEST_LIFE, sandbox, sandbox.driver(), "ext4", 2, 1)?;
        println!("{counts}");
        ensure!(counts.contents_checked > 0, "the cuts proved nothing:\n{counts}");
        assert_eq!(Mapping::all()?, []);
        Ok(())
    })
}

#[test]
fn a_power_cut_during_a_copy_loses_no_write_and_no_space() -> Result<()> {
    sandbox(|sandbox| {
        let power = supply::PowerSupply::new(sandbox, "ext4")?;
        let mut scene = Scene::with(sandbox, sandbox.driver().pool(power.pool()), reserved("source", Kind::Ext4))?;
        let (writer, capacity) = (Writer::start(&scene.target)?, scene.driver.capacity()?);
        scene.stop_in_copy(snapshot_request("snapshot", &scene.source))?;
        writer.expect_progress()?;
        let acknowledged = writer.round();

        power.cut(&mut scene.driver)?;
        writer.stop()?;
        power.reboot(&scene.driver)?;
        scene.driver.restart()?;

        assert!(round_in(&scene.driver.mount(&scene.source)?)? >= acknowledged);
        scene.expect_no_view()?;
        wait_until("the copy's space is free", || Ok(scene.driver.capacity()? > capacity - MIB))?;
        scene.finish()
    })
}
