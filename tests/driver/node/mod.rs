//! The node service, on real mounts and loop devices.

mod formatting;
mod orchestrators;
mod retries;
mod unpublish;
