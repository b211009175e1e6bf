//! Stowage, a CSI storage driver. `docs/architecture.md` explains the layers.

mod csi;
mod host;

pub use csi::proto;
