//! Output through an `exec` that may drop its end.

use std::process::Command;
use std::time::{Duration, Instant};

use crate::harness::*;

/// A busy machine can only lengthen the wait. The cluster suite shows that it is long enough.
#[test]
fn a_command_in_a_nomad_task_waits_for_its_output_to_arrive() -> Result<()> {
    let (mut command, start) = (Command::new(STOWAGE), Instant::now());
    run(command.args(["completions", "fish"]).env("NOMAD_ALLOC_DIR", "/alloc").env("NOMAD_ALLOC_ID", "any"))?;
    assert!(start.elapsed() >= Duration::from_secs(1));
    Ok(())
}
