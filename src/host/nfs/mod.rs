//! NFS 4.2 over the loopback of a [`Network`](super::Network): the kernel's client, and NFS-Ganesha as the server.

pub mod client;
mod ganesha;
mod jail;

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

pub use ganesha::{Ganesha, Squash};

/// Each client and each server has a network to itself, so all can have the same address.
pub const ADDRESS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 2049));
