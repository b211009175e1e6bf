//! Carries gRPC over a Unix socket: where to listen, who is calling, how much is let in, and when to stop.

mod admission;
mod authority;
mod connection;
mod endpoint;
mod error;
mod listener;
mod server;

pub use admission::{MAX_MESSAGE_BYTES, Slot};
pub use connection::Connection;
pub use endpoint::Endpoint;
pub use error::Error;
pub use listener::Listener;
pub use server::serve;
