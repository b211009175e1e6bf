//! The chart and the manifests on three real kubelets, each with another distribution's directory.

mod backups;
mod claims;
mod database;
mod doctor;
mod harness;
mod hcloud;
mod installs;
mod linstor;
mod manual;
mod many_nodes;
mod moves;
mod nodes;
mod pools;
mod sidecars;
mod snapshots;
mod upgrades;
