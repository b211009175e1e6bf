//! The places that volumes are kept in.

pub mod pool;
