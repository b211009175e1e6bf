//! The kills of `tests/driver/crash`, on logical volumes and with encryption.

use std::time::Duration;

use rustix::process::Signal;

use crate::harness::*;
use crate::workload::Workload;

const KILLS: usize = 4;
/// Long enough for a few calls of each tenant in the emulator.
const LONGEST_LIFE: Duration = Duration::from_secs(8);

fn kill_at_random_instants(sandbox: &Sandbox) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut workload = Workload::of(&[Kind::Ext4, Kind::Block], sandbox.driver().start()?, random.u64(..));
    workload.move_in()?;
    for kill in 1..=KILLS {
        workload.interrupt(LONGEST_LIFE.mul_f64(random.f64()), Signal::KILL).with_context(|| format!("kill {kill}"))?;
    }
    workload.move_out()?;
    let counts = workload.counts();
    println!("{counts}");
    ensure!(counts.contents_checked > 0 && !counts.interrupted.is_empty(), "the kills proved nothing");
    workload.expect_nothing_left(sandbox)
}

#[test]
fn no_kill_loses_or_leaks_a_logical_volume() -> Result<()> {
    sandbox(|sandbox| {
        let thin_pool = Variant::choose_thin(sandbox, GIB)?;
        kill_at_random_instants(sandbox)?;
        wait_until("no logical volume is left", || Ok(thin_pool.volumes()?.is_empty()))
    })
}

#[test]
fn no_kill_loses_or_leaks_an_encrypted_volume() -> Result<()> {
    sandbox(|sandbox| Variant::choose_encrypted(sandbox).and_then(|_| kill_at_random_instants(sandbox)))
}
