//! Black-box tests of `stowage serve` on real mounts and loop devices. They need root.

mod harness;

mod isolation;
mod serving;
