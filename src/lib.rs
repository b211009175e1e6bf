//! Stowage, a CSI storage driver. `docs/architecture.md` explains the layers.

mod admin;
mod archive;
mod backend;
mod backup;
mod causes;
mod cli;
mod csi;
mod doctor;
mod driver;
mod host;
mod http;
mod kubernetes;
mod metrics;
mod nfs;
mod node;
mod nomad;
mod peers;
mod pool;
mod requests;
mod restic;
mod settings;
mod transfer;
mod volume;

pub use cli::run;
pub use csi::proto;

/// Property tests try the same cases on every run, and keep no file of past failures.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
