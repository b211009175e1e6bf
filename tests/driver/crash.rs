//! A few kills in a mixed workload. `benches/crash.rs` runs the same for much longer.

mod workload;

use crate::harness::*;

#[test]
fn what_was_acknowledged_survives_kills_at_random_instants() -> Result<()> {
    sandbox(|sandbox| {
        let counts = workload::run(sandbox, 8, 1)?;
        ensure!(!counts.interrupted.is_empty() && counts.contents_checked > 0, "the kills proved nothing:\n{counts}");
        Ok(())
    })
}
