//! What stowage does for Kubernetes beyond CSI.

pub mod controller;
