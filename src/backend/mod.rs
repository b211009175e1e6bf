//! The places that volumes are kept in.

pub mod local;
pub mod peers;
pub mod pool;
pub mod shared;
