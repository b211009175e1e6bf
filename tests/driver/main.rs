//! Black-box tests of `stowage` on real mounts and loop devices. They need root.

mod harness;

mod backups;
mod bad_input;
mod callers;
mod chart;
mod commands;
mod containers;
mod controller;
mod crash;
mod filesystems;
mod format1;
mod hcloud;
mod image;
mod isolation;
mod jobs;
mod kubernetes;
mod large_folders;
mod linstor;
mod manual;
mod monitoring;
mod moves;
mod node;
mod nomad;
mod peers;
mod pools;
mod propagation;
mod reservation;
mod restore;
mod serving;
mod shared;
mod snapshots;
mod store;
mod surface;
