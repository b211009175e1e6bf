//! The `linstor` backend, against the stand-in for LINSTOR, whose volumes are loop devices under DRBD's rules.

mod access;
mod attaching;
pub mod cluster;
mod conformance;
mod copies;
mod interruptions;
mod mounting;
mod old_volumes;
mod parameters;
mod placement;
mod shipping;
mod standin;
mod status;
mod volumes;
