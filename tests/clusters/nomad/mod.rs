//! The jobs in `deploy/nomad` on three real Nomad clients with the Docker driver.

mod backups;
mod clients;
mod doctor;
mod examples;
mod exec;
mod harness;
mod hcloud;
mod installs;
mod linstor;
mod manual;
mod moves;
mod namespaces;
mod snapshots;
mod upgrades;
mod volumes;
