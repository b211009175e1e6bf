//! A few kills and power cuts in a mixed workload. `benches/crash.rs` runs the same for much longer.

pub mod workload;

use crate::harness::*;

#[test]
fn what_was_acknowledged_survives_kills_at_random_instants() -> Result<()> {
    sandbox(|sandbox| {
        let counts = workload::run(sandbox, 8, 1)?;
        ensure!(!counts.interrupted.is_empty() && counts.contents_checked > 0, "the kills proved nothing:\n{counts}");
        Ok(())
    })
}

#[test]
fn what_was_acknowledged_survives_power_cuts_at_random_instants() -> Result<()> {
    sandbox(|sandbox| {
        for filesystem in ["ext4", "xfs", "btrfs"] {
            let counts = workload::run_with_power_cuts(sandbox, sandbox.driver(), filesystem, 3, 1)?;
            ensure!(counts.contents_checked > 0, "the cuts proved nothing:\n{counts}");
        }
        Ok(())
    })
}

/// The control: it shows that a cut loses what was not synced.
#[test]
fn power_cuts_catch_a_driver_whose_syncs_do_nothing() -> Result<()> {
    const SYNCS: &str = "fsync,fdatasync,syncfs";
    sandbox(|sandbox| {
        let (trace, inject) = (format!("--trace={SYNCS}"), format!("--inject={SYNCS}:retval=0"));
        let careless = sandbox.driver().wrapper(["strace", "-f", "--seccomp-bpf", "-o", "/dev/null", &trace, &inject]);

        let loss = workload::run_with_power_cuts(sandbox, careless, "ext4", 30, 1).expect_err("nothing was lost");

        ensure!(loss.is::<workload::AfterCut>(), loss);
        println!("{loss:#}");
        Ok(())
    })
}
