//! Every way a call can fail. A message names the cause, then the fix.

use std::net::SocketAddr;
use std::path::PathBuf;

use rustix::io::Errno;

use super::{JobInfo, Name, NodeId, NodeLabel, PoolName, Size, SnapshotId, VolumeId};
use crate::host;
use crate::host::filesystem::UnknownFsType;
use crate::host::mount::BadFlag;

pub type Result<T> = std::result::Result<T, Error>;

/// `None` for a node whose name is not known.
pub fn how_to_forget(node: Option<&NodeLabel>) -> String {
    format!("run `stowage node forget {}` or name it in --forget-nodes", node.map_or("NODE", NodeLabel::as_str))
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the request has no {0}; it is required")]
    Missing(&'static str),
    #[error("{field} {problem}")]
    BadField { field: &'static str, problem: String },
    #[error(transparent)]
    BadFlag(#[from] BadFlag),
    #[error(transparent)]
    UnknownFsType(#[from] UnknownFsType),
    #[error("the parameter {name:.64} is unknown; remove it, or use one of: {known}", name = format!("{name:?}"))]
    UnknownParameter { name: String, known: String },
    #[error("the parameter {name:.64} has a bad value; give {expected}", name = format!("{name:?}"))]
    BadParameter { name: String, expected: &'static str },
    /// A request that no volume of this backend could meet.
    #[error("{0}")]
    Unsupported(String),
    #[error("the starting token is not one that stowage gave out; list again from the start")]
    BadToken,
    #[error("the size must be at least {minimum} ({reason}) but is limited to {limit}; raise or remove the limit")]
    OverLimit { minimum: Size, reason: &'static str, limit: Size },
    #[error("the {0} of files in the source do not fit in the new volume; ask for a larger size")]
    TooSmallForSource(Size),
    #[error("the volume has {size} and not the {required} required; expand it through the controller first")]
    NotExpanded { size: Size, required: Size },

    #[error("volume {0} does not exist; check the id, and that this is the driver that made it")]
    NoVolume(VolumeId),
    #[error("snapshot {0} does not exist; check the id, and that this is the driver that made it")]
    NoSnapshot(SnapshotId),
    #[error("no {what} has the id or name {named:?}; see `stowage {what} list`")]
    NoneNamed { what: &'static str, named: String },
    #[error("it lay on node {0}, which is forgotten, so it counts as deleted already")]
    WentWithNode(NodeLabel),
    #[error("more than one {what} goes by {named:?}; give one of the ids: {ids}")]
    Ambiguous { what: &'static str, named: String, ids: String },
    #[error("cannot tell what goes by {named:?}, so give an id: {gap}")]
    NameUncertain { named: String, gap: String },
    #[error("volume {id} is not mounted at {path:?}; give the path that it is staged or published at")]
    NotMountedAt { id: VolumeId, path: PathBuf },
    #[error("the name {name:?} is taken, and by one with another {difference}; choose another name or delete that one")]
    NameTaken { name: Name, difference: &'static str },
    #[error("{path:?} already has {occupant} mounted on it; unmount that first, or use another path")]
    PathTaken { path: PathBuf, occupant: &'static str },

    #[error("the copy for {0} was cancelled, and nothing is left of it")]
    Cancelled(String),
    #[error("the copy goes on, with {0}; repeat the call to wait for it")]
    StillCopying(JobInfo),
    #[error("{0}; repeat the call to wait for it")]
    StillShipping(String),
    #[error("another operation on {0} is still running; retry when it has finished")]
    Busy(String),
    #[error(
        "volume {0} was written to during every try at copying it, so the copy would be torn; pause its writer, or \
         take a snapshot with allowTorn=true, or use an image: one with a filesystem is frozen for the copy, and a raw \
         one needs the module dm_snapshot"
    )]
    KeptChanging(VolumeId),

    #[error("pool {pool:?} has {free} free but {wanted} was requested; ask for less or grow the pool")]
    PoolFull { pool: PathBuf, free: Size, wanted: Size },
    #[error("the requested topology allows none of the nodes within reach ({0}); ask for one by stowage.csi/node")]
    NoSuchPlace(String),
    #[error(
        "the source lies on node {0}, and a copy to another needs a later release on both; upgrade them, or allow \
         that node"
    )]
    SourceElsewhere(NodeLabel),
    #[error("node {node} has no pool {pool}: {why}")]
    NoPool { node: NodeLabel, pool: PoolName, why: String },
    #[error("{id} lies in the pool {pool}, which its node's driver does not serve; give that to it with --extra-pool")]
    InOtherPool { id: String, pool: PoolName },
    #[error("pool {pool:?} cannot be used: {problem}")]
    PoolUnusable { pool: PathBuf, problem: String },
    #[error(
        "{id} is damaged: {problem}; if it is still mounted, copy its data out before you unmount it. Then use \
         `stowage volume restore --from-backup`, restore its folder {folder:?} from a backup of the pool, or delete it"
    )]
    Damaged { id: String, problem: String, folder: PathBuf },
    #[error(
        "locks on the pool {0:?} do not reach other nodes, so two could write one image; use type=directory, or mount \
         the filesystem with locking"
    )]
    NoLocks(PathBuf),
    #[error(
        "the pool {0:?} is on SMB, whose locks would also shut out the image's own loop device; use type=directory, or \
         put the pool on NFS"
    )]
    NoImagesOnSmb(PathBuf),
    #[error(
        "node {0} has been declared gone for good; take it out of any --forget-nodes, then run `stowage node forget \
         {0} --undo`"
    )]
    Forgotten(NodeLabel),
    #[error("another machine is running as node {0} on this pool; give each machine a --node-id of its own")]
    NodeIdInUse(NodeLabel),
    #[error(
        "another machine has volumes of this pool mounted as node {0}; give each machine a --node-id of its own, or, \
         if this one replaces that one, run `stowage node release {0}`"
    )]
    NodeIdHasMounts(NodeLabel),
    #[error("node {holder} holds volume {id} for itself, so two nodes may be writing; stop the workload on this one")]
    TakenOver { id: String, holder: NodeLabel },
    #[error(
        "cannot tell whether node {0} has stopped, since it runs a release that does not answer through the pool; \
         upgrade it, or, only if it is off, {forget}",
        forget = how_to_forget(Some(.0))
    )]
    CannotAsk(NodeLabel),
    #[error("node {0} still answers, so it is not gone; stop it first")]
    NotGone(NodeLabel),
    #[error("only the shared backend holds volumes for a stopped node; run this there")]
    NothingToRelease,
    #[error("this process only mounts volumes; run the command where the controller runs")]
    NoController,

    #[error(
        "node {0} is none of this controller's peers; add it to --peers, or, only if it is gone for good, {forget}",
        forget = how_to_forget(Some(.0))
    )]
    NotAPeer(NodeLabel),
    #[error(
        "node {node} cannot be reached: {cause}; put that right, or, only if it is gone for good, {forget}",
        forget = how_to_forget(node.name())
    )]
    Unreachable { node: Peer, cause: String },
    #[error("this controller knows no peer; list the nodes in --peers or in the peers file")]
    NoPeers,
    #[error("the list would be incomplete, because {0}")]
    Incomplete(Box<Self>),
    #[error("two peers with different pools both call themselves {0}; give each node a --node-id of its own")]
    Namesakes(NodeLabel),
    #[error("the peers file {file:?} cannot be used: {problem}")]
    BadPeerFile { file: PathBuf, problem: String },
    #[error("{message} (on node {node})")]
    Remote { node: NodeLabel, kind: ErrorKind, message: String },
    #[error("a message cannot be read or written as JSON ({0}); run the same release on all nodes")]
    Garbled(#[from] serde_json::Error),
    #[error("volume {id} lies on node {owner} and this is {here}; run the workload on {owner}")]
    WrongNode { id: VolumeId, owner: NodeLabel, here: NodeLabel },

    #[error("volume {id} is still in use {place}; stop the workload using it, then retry")]
    InUse { id: VolumeId, place: String },
    #[error("node {node} still serves volume {id} to other nodes; stop the workloads using it, then retry")]
    Exported { id: VolumeId, node: NodeId },
    /// A request that another volume could meet, but not this one as it is.
    #[error("volume {id} cannot be used this way: {reason}")]
    Unsuitable { id: VolumeId, reason: String },
    #[error("the request has no staging_target_path; stage the volume, and give that path")]
    NoStagingPath,
    #[error("{path:?} cannot be used as a mount point: {problem}")]
    BadMountPoint { path: PathBuf, problem: &'static str },
    #[error(
        "the mount at {0:?} did not reach the caller's mount namespace, so the workload would write to the node's own \
         disk; mount the orchestrator's folder (the kubelet's root directory) into stowage's container at the same \
         path with bidirectional (rshared) propagation, and make it a shared mount on the host (mount --make-rshared)"
    )]
    MountNotVisible(PathBuf),
    #[error(
        "the ext4 filesystem of volume {0} cannot grow while mounted, as stowage lacks CAP_SYS_RESOURCE; it grows \
         when it is next staged, so restart the workload"
    )]
    GrowsAtNextStage(VolumeId),

    #[error("this backend has no {0}; go by the capabilities that the driver advertises")]
    NotOffered(&'static str),
    /// A failure that only one backend has.
    #[error("{cause}")]
    Backend { kind: ErrorKind, cause: Box<dyn std::error::Error + Send + Sync> },
    #[error(transparent)]
    Host(#[from] host::Error),
    #[error("an operation ended unexpectedly ({0}); retry, and report this as a bug")]
    Panicked(#[from] tokio::task::JoinError),
}

/// What is known of a node that does not answer.
#[derive(Debug, thiserror::Error)]
pub enum Peer {
    #[error("{0}")]
    Named(NodeLabel),
    #[error("{0} at {1}")]
    NamedAt(NodeLabel, SocketAddr),
    #[error("at {0}")]
    At(SocketAddr),
    /// An entry in the list of peers that gave no address.
    #[error("{0}")]
    Unresolved(String),
}

impl Peer {
    pub fn named(name: &str) -> Self {
        NodeLabel::parse(name).map_or_else(|| Self::Unresolved(name.into()), Self::Named)
    }

    fn name(&self) -> Option<&NodeLabel> {
        match self {
            Self::Named(name) | Self::NamedAt(name, _) => Some(name),
            Self::At(_) | Self::Unresolved(_) => None,
        }
    }
}

/// What a caller can do about an error.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// Correct the request.
    Invalid,
    /// Ask for another size.
    OutOfRange,
    NotFound,
    /// Something else has the name or the path.
    Conflict,
    /// Try again, as it is.
    Retry,
    /// Make room.
    Exhausted,
    /// Put the system right first.
    Blocked,
    /// Let the source of a copy come to rest.
    #[serde(rename = "restless")]
    SourceChanged,
    /// Wait for a node or a service to return.
    Unreachable,
    Damaged,
    NotOffered,
    /// Also any kind that only a newer peer knows.
    #[serde(other)]
    Internal,
}

/// An error on its way to another node.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub struct Refusal {
    pub kind: ErrorKind,
    pub message: String,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { kind: error.kind(), message: error.to_string() }
    }
}

impl Error {
    /// Whether this refusal to make something also shows that no earlier call made it. `NoSuchPlace` does not, because
    /// it can arise before any pool is searched.
    pub fn proves_absence(&self) -> bool {
        matches!(self.kind(), ErrorKind::Exhausted | ErrorKind::SourceChanged) && !matches!(self, Self::NoSuchPlace(_))
    }

    /// The node that did not answer, if it is known by name.
    pub fn unreachable_node(&self) -> Option<&NodeLabel> {
        match self {
            Self::Unreachable { node: Peer::Named(node) | Peer::NamedAt(node, _), .. } => Some(node),
            _ => None,
        }
    }

    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Missing(_)
            | Self::BadField { .. }
            | Self::BadFlag(_)
            | Self::UnknownFsType(_)
            | Self::UnknownParameter { .. }
            | Self::BadParameter { .. }
            | Self::Ambiguous { .. }
            | Self::NothingToRelease
            | Self::Unsupported(_) => ErrorKind::Invalid,
            Self::OverLimit { .. } | Self::TooSmallForSource(_) | Self::NotExpanded { .. } => ErrorKind::OutOfRange,
            Self::NoVolume(_)
            | Self::NoSnapshot(_)
            | Self::NoneNamed { .. }
            | Self::WentWithNode(_)
            | Self::NotMountedAt { .. } => ErrorKind::NotFound,
            Self::NameTaken { .. } | Self::PathTaken { .. } => ErrorKind::Conflict,
            Self::Cancelled(_) => ErrorKind::SourceChanged,
            Self::BadToken | Self::StillCopying(_) | Self::StillShipping(_) | Self::Busy(_) => ErrorKind::Retry,
            Self::PoolFull { .. } | Self::NoPool { .. } | Self::NoSuchPlace(_) | Self::SourceElsewhere(_) => {
                ErrorKind::Exhausted
            }
            Self::PoolUnusable { .. }
            | Self::InOtherPool { .. }
            | Self::NoLocks(_)
            | Self::NoImagesOnSmb(_)
            | Self::Forgotten(_)
            | Self::NodeIdInUse(_)
            | Self::NodeIdHasMounts(_)
            | Self::TakenOver { .. }
            | Self::NotGone(_)
            | Self::NoController
            | Self::Namesakes(_)
            | Self::WrongNode { .. }
            | Self::InUse { .. }
            | Self::Exported { .. }
            | Self::Unsuitable { .. }
            | Self::NoStagingPath
            | Self::BadMountPoint { .. }
            | Self::MountNotVisible(_)
            | Self::GrowsAtNextStage(_) => ErrorKind::Blocked,
            Self::NotAPeer(_)
            | Self::Unreachable { .. }
            | Self::NoPeers
            | Self::CannotAsk(_)
            | Self::NameUncertain { .. }
            | Self::Incomplete(_)
            | Self::BadPeerFile { .. } => ErrorKind::Unreachable,
            Self::Remote { kind, .. } | Self::Backend { kind, .. } => *kind,
            Self::NotOffered(_) => ErrorKind::NotOffered,
            Self::KeptChanging(_) => ErrorKind::SourceChanged,
            Self::Damaged { .. } => ErrorKind::Damaged,
            Self::Host(error) => kind_of_host_error(error),
            Self::Panicked(_) | Self::Garbled(_) => ErrorKind::Internal,
        }
    }
}

fn kind_of_host_error(error: &host::Error) -> ErrorKind {
    match error {
        host::Error::RefusedFlag { .. } | host::Error::IgnoredOwner { .. } => ErrorKind::Invalid,
        host::Error::MissingTool { .. } => ErrorKind::Blocked,
        host::Error::Tool { .. } => ErrorKind::Internal,
        host::Error::Io { .. } => match error.errno() {
            Some(Errno::NOSPC | Errno::DQUOT) => ErrorKind::Exhausted,
            Some(Errno::FBIG) => ErrorKind::OutOfRange,
            Some(Errno::NAMETOOLONG) => ErrorKind::Invalid,
            Some(Errno::PERM | Errno::ACCESS | Errno::ROFS | Errno::BUSY) => ErrorKind::Blocked,
            _ => ErrorKind::Internal,
        },
    }
}
