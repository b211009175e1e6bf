//! Makes a file or a tree on one node equal to that on another, and sends only what differs.
//!
//! Neither side remembers anything. Each pass reads all the data on both, so a pass can follow any failure, and it
//! proves the two equal where it sends nothing. The sender offers a batch of digests, the receiver says which chunks it
//! wants, and their bytes follow the next batch. So both sides read their disks at the same time.

mod attributes;
mod chunks;
mod receive;
mod send;
#[cfg(test)]
mod tests;
mod tree;
mod wire;

pub use receive::{ReceiveOptions, receive_file, receive_tree};
pub use send::{send_file, send_tree};
pub use wire::Wire;

mod proto {
    tonic::include_proto!("stowage.sync");
}
