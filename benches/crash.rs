//! Kills the driver 200 times in a mixed workload, then cuts its power 200 times. As root:
//! `cargo bench --bench crash [-- SEED]`.

#[path = "../tests/driver/harness/mod.rs"]
mod harness;
#[path = "../tests/driver/crash/workload/mod.rs"]
mod workload;

use std::time::Instant;

const KILLS: usize = 200;

/// For each filesystem of the pool.
const CUTS: [(&str, usize); 3] = [("ext4", 100), ("xfs", 50), ("btrfs", 50)];

fn main() -> harness::Result<()> {
    harness::sandbox(|sandbox| {
        let seed = std::env::args().skip(1).find(|word| word != "--bench").map_or(Ok(1), |word| word.parse())?;
        let report = |what: String, start: Instant, counts| {
            println!("{what} with seed {seed} in {:.0?}; nothing lost and nothing left\n{counts}", start.elapsed());
        };
        report(format!("{KILLS} kills"), Instant::now(), workload::run(sandbox, KILLS, seed)?);
        for (filesystem, cuts) in CUTS {
            let run = || workload::run_with_power_cuts(sandbox, sandbox.driver(), filesystem, cuts, seed);
            report(format!("{cuts} power cuts on {filesystem}"), Instant::now(), run()?);
        }
        Ok(())
    })
}
