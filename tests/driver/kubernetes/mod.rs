//! The Kubernetes side of stowage, against a real API server.

mod attachment;
mod cluster;
mod expansion;
mod snapshots;
