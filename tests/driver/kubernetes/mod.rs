//! The Kubernetes side of stowage, against a real API server.

mod adoption;
mod attachment;
mod backups;
pub mod cluster;
mod departures;
mod election;
mod expansion;
mod failover;
mod fleet;
mod jobs;
mod many_nodes;
mod moves;
mod provisioning;
mod scheduling;
pub mod snapshots;
mod status;
