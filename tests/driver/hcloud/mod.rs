//! The `hcloud` backend, against the stand-in for Hetzner's API, whose volumes are loop devices.

mod attaching;
mod client;
pub mod cloud;
mod conformance;
mod mounting;
mod old_volumes;
mod startup;
mod tokens;
mod volumes;
