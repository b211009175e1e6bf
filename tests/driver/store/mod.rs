//! The contract suite of `Store`: what every way to hold a volume in a pool must do.
//!
//! Each `test_each_store!` runs for the cases in `harness/kinds.rs`. A test of one kind alone stands beside the
//! contract that it refines.

mod access;
mod copies;
mod growth;
mod lifecycle;
mod mounts;
mod reboots;
mod sanity;
mod sharing;
mod space;
mod stats;
mod transfer;
