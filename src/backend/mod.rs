//! The places that volumes are kept in.

mod attached;
pub mod hcloud;
pub mod http;
pub mod linstor;
pub mod local;
pub mod peers;
pub mod pool;
pub mod shared;

pub use http::Secret;
