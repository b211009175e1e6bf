//! Backups in restic's format. `docs/architecture.md` says what a backup holds.
//!
//! All work on a repository is done by a worker process, which gives its memory back when it ends. `rustic_core` reads
//! the index, prunes and checks. This module has what that lacks: restic's locks, a backup that a workload cannot
//! mislead and that misses no file, and a restore that cannot leave its volume.

mod adapter;
mod archiver;
mod cache;
mod cipher;
mod client;
mod completeness;
mod fetch;
mod location;
mod lock;
mod nodes;
mod opening;
mod packer;
pub mod protocol;
mod reading;
mod session;
mod snapshots;
mod source;
mod storage;
mod storing;
mod upkeep;
pub mod worker;

pub use client::{Lane, Opening, Repository, Worker};
pub use location::Location;
