//! Stowage, a CSI storage driver. `docs/architecture.md` explains the layers.

mod admin;
mod backend;
mod cli;
mod csi;
mod host;
mod kubernetes;
mod metrics;
mod node;
mod nomad;
mod volume;

pub use cli::run;
pub use csi::proto;
pub use kubernetes::controller as sidecars;

/// Property tests try the same cases on every run, and keep no file of past failures.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
