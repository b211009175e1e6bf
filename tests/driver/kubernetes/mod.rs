//! The Kubernetes side of stowage, against a real API server.

mod attachment;
pub mod cluster;
mod departures;
mod election;
mod expansion;
mod failover;
mod fleet;
mod jobs;
mod provisioning;
mod scheduling;
mod snapshots;
