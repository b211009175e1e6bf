//! Kills the driver 200 times in a mixed workload. As root: `cargo bench --bench crash [-- SEED]`.

#[path = "../tests/driver/harness/mod.rs"]
mod harness;
#[path = "../tests/driver/crash/workload/mod.rs"]
mod workload;

const KILLS: usize = 200;

fn main() -> harness::Result<()> {
    harness::sandbox(|sandbox| {
        let seed = std::env::args().skip(1).find(|word| word != "--bench").map_or(Ok(1), |word| word.parse())?;
        let start = std::time::Instant::now();
        let counts = workload::run(sandbox, KILLS, seed)?;
        println!("{KILLS} kills with seed {seed} in {:.0?}; nothing lost and nothing left\n{counts}", start.elapsed());
        Ok(())
    })
}
