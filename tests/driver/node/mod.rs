//! The node service, on real mounts and loop devices.

mod access;
mod formatting;
mod growth;
mod mounts;
mod orchestrators;
mod retries;
mod stats;
mod unpublish;
