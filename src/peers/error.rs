//! The refusals that come of what the nodes remember of each other.

use crate::volume::{Error, ErrorKind, Name, NodeLabel};

#[derive(Debug, thiserror::Error)]
pub enum PeerError {
    #[error(
        "node {0} has lost the pool that held its volumes and snapshots, and has another; mount that pool's disk and \
         restart stowage there, or, only if the data is gone for good, run `stowage node forget {0} --lost-pool`"
    )]
    LostPool(NodeLabel),
    #[error("node {0} has the pool that the other nodes know, so there is none to forget; check the node's name")]
    NoLostPool(NodeLabel),
    #[error(
        "a volume named {name:?} could be made twice, as {reason}, so ask for one node by stowage.csi/node or wait: \
         {cause}"
    )]
    NameUnsafe { name: Name, reason: &'static str, cause: Box<Error> },
}

impl From<PeerError> for Error {
    fn from(error: PeerError) -> Self {
        let kind = match error {
            PeerError::LostPool(_) | PeerError::NoLostPool(_) => ErrorKind::Blocked,
            PeerError::NameUnsafe { .. } => ErrorKind::Unreachable,
        };
        Self::Backend { kind, cause: error.into() }
    }
}
