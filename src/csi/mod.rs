//! The CSI services.

pub mod proto;
