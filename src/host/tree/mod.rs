//! Copying, archiving and removing files and folders that a workload controls.
//!
//! A workload can rename anything, or swap it for a symlink or a FIFO, at any instant. So every step goes through a
//! descriptor, follows no symlink and stays on one mount.

mod attributes;
mod contents;
mod copy;
mod crew;
mod digest;
mod entry;
mod extents;
mod fingerprint;
mod flush;
mod group;
mod holes;
mod mirror;
mod nesting;
mod pack;
mod remove;
#[cfg(test)]
mod tests;
mod unpack;
mod usage;
mod walk;

pub use attributes::Attributes;
pub use contents::{Method, clear, copy_file, is_blank};
pub use copy::copy;
pub use extents::shared_bytes;
pub use fingerprint::{Fingerprint, fingerprint, fingerprint_of_file};
pub use flush::while_writing_back;
pub use group::share_with_group;
pub use mirror::Mirror;
pub use pack::{pack, pack_image};
pub use remove::remove;
pub use unpack::{Neighbours, unpack, unpack_image};
pub use usage::used_bytes;
