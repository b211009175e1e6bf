//! Copying and removing files and folders that a workload controls.
//!
//! A workload can rename anything, or swap it for a symlink or a FIFO, at any instant. So every step goes through a
//! descriptor, follows no symlink and stays on one mount.

mod attributes;
mod contents;
mod copy;
mod entry;
mod fingerprint;
mod flush;
mod remove;
#[cfg(test)]
mod tests;
mod walk;

pub use contents::{Method, copy_file, is_blank};
pub use copy::copy;
pub use fingerprint::fingerprint;
pub use remove::remove;
