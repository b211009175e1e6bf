//! Walking, copying and removing files and folders that a workload controls.
//!
//! A workload can rename anything, or swap it for a symlink or a FIFO, at any instant. So every step goes through a
//! descriptor, follows no symlink and stays on one mount.

mod attributes;
pub mod contents;
mod copy;
mod digest;
pub mod entry;
pub mod extents;
mod fingerprint;
mod flush;
mod group;
mod links;
mod listing;
mod mirror;
mod remove;
mod special;
#[cfg(test)]
mod tests;
mod usage;
mod walk;
mod workers;

pub use attributes::{Attributes, Inode, drop_acls};
pub use contents::{Method, Neighbours, clear, copy_file, is_blank, is_blank_from};
pub use copy::{copy, copy_reporting};
pub use digest::{Digest, times_show_mapped_writes};
pub use entry::Entry;
pub use extents::shared_bytes;
pub use fingerprint::{Fingerprint, TIMESTAMP_GRAIN, expose_mapped_writes, fingerprint, fingerprint_of_file};
pub use flush::{Flush, start_writing, while_writing_back, write_and_forget};
pub use group::share_with_group;
pub use links::FirstPaths;
pub use mirror::Mirror;
pub use remove::remove;
pub use special::Special;
pub use usage::{Used, usage, used_bytes};
pub use walk::{Step, Walk};
