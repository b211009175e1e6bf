//! What can keep a node from a volume that another serves.

use crate::volume::{Error, ErrorKind, NodeId, NodeLabel, Peer, VolumeId};

#[derive(Debug, thiserror::Error)]
pub enum NfsError {
    #[error(
        "this node's kernel has no NFS 4 client, which a volume for many nodes needs; install the kernel's package of \
         extra modules and run `modprobe nfsv4`, or run the workload on another node"
    )]
    NoClient,
    #[error(
        "a filesystem for many nodes is served over the peer port, and this driver has no peers; install stowage's \
         chart, give its Nomad job a peer_secret, or give --peers, or else ask for ReadWriteOnce"
    )]
    NoPeers,
    #[error("volume {id} has no server yet: {cause}")]
    NoServer { id: VolumeId, cause: String },
    #[error("node {0} did not answer the controller in time, so it cannot serve; check its load and its peer port")]
    NoCandidate(NodeLabel),
    #[error("no workload on node {node} has volume {id}, so the node may not reach it; mount it through a pod")]
    NotPublished { id: VolumeId, node: NodeLabel },
    #[error("volume {id} waits for node {node}, which may still be writing to it: {evidence}; bring that node back")]
    NotFenced { id: VolumeId, node: NodeId, evidence: String },
    #[error("node {node}, which serves it, cannot be reached: {cause}; bring that node or its driver back")]
    Away { node: Peer, cause: std::io::Error },
    #[error("this node does not serve the volume, or not to the node that asks")]
    NotServed,
    #[error("the NFS server of volume {0} does not answer; retry when its node is back")]
    Hung(VolumeId),
}

impl From<NfsError> for Error {
    fn from(error: NfsError) -> Self {
        use NfsError::*;
        let kind = match &error {
            NoClient => ErrorKind::Blocked,
            NoPeers => ErrorKind::Invalid,
            NotPublished { .. } => ErrorKind::NotFound,
            NoServer { .. } | NoCandidate(_) | NotFenced { .. } | Away { .. } | NotServed | Hung(_) => {
                ErrorKind::Unreachable
            }
        };
        Self::Backend { kind, cause: error.into() }
    }
}
