//! The CSI services.

pub mod proto;
pub mod transport;
