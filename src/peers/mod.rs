//! How stowage processes find and ask each other, so that any of them can answer for all.

mod authority;
mod caller;
mod checks;
mod cluster;
mod discovery;
mod error;
mod keyring;
mod lead;
mod link;
mod member;
mod members;
mod metrics;
mod namesakes;
pub mod protocol;
mod relay;
mod responder;
mod route;
mod server;
mod startup;
pub mod stream;
mod survey;
mod sync;
#[cfg(test)]
mod tests;
mod tls;
mod tunnel;

pub use checks::without_peers;
pub use cluster::{Answers, Cluster};
pub use discovery::Discovery;
pub use error::PeerError;
use keyring::Keyring;
pub use lead::Remarks;
pub use link::Link;
pub use member::Member;
pub use members::PoolMembers;
use protocol::PoolStatus;
pub use relay::Transfers;
use responder::Responder;
pub use route::{AnyNode, ListItem, Route};
pub use startup::{Flags, PeerServer, Peering};
pub use survey::{Reachability, Survey};
pub use tls::provider as crypto_provider;
pub use tunnel::{Dialer, Tunnel};

mod proto {
    tonic::include_proto!("stowage.peer");
}
