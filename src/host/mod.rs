//! Everything that touches the kernel or runs a tool.
#![allow(unsafe_code, reason = "some ioctls and syscalls have no safe wrapper")]

mod error;
pub mod tree;

pub use error::{Context, Error, Result};
