//! Walking, copying and removing files and folders that a workload controls.
//!
//! A workload can rename anything, or swap it for a symlink or a FIFO, at any instant. So every step goes through a
//! descriptor, follows no symlink and stays on one mount.

pub mod attributes;
pub mod contents;
mod copy;
pub mod digest;
pub mod entry;
mod extents;
pub mod fingerprint;
pub mod flush;
mod group;
mod mirror;
mod remove;
#[cfg(test)]
mod tests;
mod usage;
pub mod walk;
mod workers;

pub use attributes::Attributes;
pub use contents::{Method, Neighbours, clear, copy_file, is_blank};
pub use copy::copy;
pub use extents::shared_bytes;
pub use fingerprint::{Fingerprint, fingerprint, fingerprint_of_file};
pub use flush::while_writing_back;
pub use group::share_with_group;
pub use mirror::Mirror;
pub use remove::remove;
pub use usage::used_bytes;
