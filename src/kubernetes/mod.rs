//! What Kubernetes expects around a CSI driver, built in so that no sidecar is needed.

pub mod access;
pub mod checks;
pub mod client;
pub mod controller;
mod controller_key;
pub mod kubelet;
pub mod peers;
