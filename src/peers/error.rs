//! The refusals that come of what the nodes remember of each other, and of who may ask them.

use std::path::PathBuf;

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
    #[error(
        "the node lacks the controller's key, {0:?}, so it lets no contents in or out; a node pod gets it within two \
         minutes of the controller's first start, so retry, or see the controller's log"
    )]
    NoKeyYet(PathBuf),
    #[error(
        "the node cannot tell a controller from another node, so it lets no contents in or out; upgrade the chart or \
         the manifests, or give it --controller-key-file"
    )]
    NoKeyFile,
    #[error(
        "the node takes this request only from a controller; run the command there, and see that the controller is \
         upgraded and has --controller-secret-file"
    )]
    NotTheController,
    #[error(
        "the node has another key than this controller's; retry in two minutes if the controller's secret is new, or \
         check the node's --controller-key-file"
    )]
    OtherKey,
}

impl From<PeerError> for Error {
    fn from(error: PeerError) -> Self {
        let kind = match error {
            PeerError::LostPool(_) | PeerError::NoLostPool(_) => ErrorKind::Blocked,
            PeerError::NoKeyYet(_) | PeerError::NoKeyFile | PeerError::NotTheController | PeerError::OtherKey => {
                ErrorKind::Blocked
            }
            PeerError::NameUnsafe { .. } => ErrorKind::Unreachable,
        };
        Self::Backend { kind, cause: error.into() }
    }
}
