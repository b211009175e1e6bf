//! How stowage processes find and ask each other, so that any of them can answer for all.

mod cluster;
mod error;
mod keyring;
mod link;
mod member;
mod protocol;
mod responder;
mod roster;
mod server;
mod survey;
mod sync;
#[cfg(test)]
mod tests;
mod tls;

pub use cluster::{Answers, Cluster};
pub use error::PeerError;
pub use keyring::Keyring;
pub use member::Member;
pub use protocol::{Request, Standing};
pub use responder::Responder;
pub use roster::{DEFAULT_PORT, Listed, PeerName, Roster};
pub use server::serve;
pub use survey::{Attendance, Survey};
pub use tls::provider as crypto_provider;

mod proto {
    tonic::include_proto!("stowage.peer");
}
