//! Black-box tests of `stowage` on real mounts and loop devices. They need root.

mod harness;

mod bad_input;
mod callers;
mod chart;
mod commands;
mod containers;
mod controller;
mod crash;
mod format1;
mod hcloud;
mod image;
mod isolation;
mod kubernetes;
mod linstor;
mod manual;
mod monitoring;
mod node;
mod nomad;
mod peers;
mod pools;
mod propagation;
mod serving;
mod shared;
mod snapshots;
mod store;
mod surface;
