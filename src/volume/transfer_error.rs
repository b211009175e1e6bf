//! The ways in which only a transfer can fail.

use std::time::Duration;

use super::{Error, ErrorKind, Name, NodeLabel, Size, VolumeId};

const AGAINST_TEARING: &str = "stop its workload, or export a snapshot of it, or give --allow-torn";

#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error("this process is only a controller, and opens no volume; run the command on a node")]
    NoNode,
    #[error(
        "a transfer needs the controller and a node in one process; on a node, start `stowage serve --backend {0} \
         --endpoint /run/stowage/transfer.sock` with the controller's settings, and give this command that --endpoint"
    )]
    NotBothRoles(String),
    #[error("{id} lies on node {owner}; run the command there, or where the controller runs")]
    Elsewhere { id: String, owner: NodeLabel },
    #[error("this driver cannot ask node {0}; run the command there, or on a controller that has it as a peer")]
    OutOfReach(NodeLabel),
    #[error("node {0} runs a release that exports and imports only for itself; upgrade it, or run the command there")]
    CannotRelay(NodeLabel),

    #[error("a directory has no image; leave out --format")]
    NoImage,
    #[error("this snapshot cannot be opened as it is; make a volume from it, and export that")]
    ClosedSnapshot,
    #[error("volume {id} is in use {place}, so the archive would be torn; {AGAINST_TEARING}")]
    Mounted { id: String, place: String },
    #[error("{0} changed while it was read, so the archive is torn; {AGAINST_TEARING}")]
    Torn(String),
    #[error("a workload has asked for volume {0}, and comes first; export it when it is free")]
    Recalled(VolumeId),

    #[error("the archive has the format {0}, which is newer than this driver; upgrade stowage")]
    Newer(u32),
    #[error("a volume named {0:?} exists already, and an import only makes a new one; choose another name")]
    Exists(Name),
    #[error("cannot tell whether the name {name:?} is free: {cause}")]
    NameUncertain { name: Name, cause: Box<Error> },
    #[error("volume {0} turned out to hold files already; run one import of a name at a time")]
    NotEmpty(VolumeId),
    #[error("the new volume {0:?} was deleted or detached meanwhile; run one import of a name at a time")]
    Superseded(Name),
    #[error("a plain tar does not say how large its volume is; give --size")]
    NoSize,
    #[error("the image has {0}; leave out --size, or give at least that")]
    SmallerThanImage(Size),
    #[error("the files do not fit in {0}; give a larger --size")]
    Overflow(Size),
    #[error("an image keeps the filesystem that it has; leave out --filesystem, or export it with --format files")]
    OtherFilesystem,
    #[error("an image cannot become a directory; leave out --type, or export it with --format files")]
    ImageAsDirectory,
    #[error("files need a filesystem; leave out --block")]
    FilesAsBlock,
    #[error("{cause}. Volume {id} is incomplete and could not be removed ({removal}); import it again, or delete it")]
    LeftBehind { id: VolumeId, cause: Box<Error>, removal: Box<Error> },

    #[error("nothing has read the archive for {} s; give it to a reader that keeps going", .0.as_secs())]
    Stalled(Duration),
    #[error("the command hung up")]
    HungUp,
    #[error("the driver is shutting down; run this again once it is back")]
    Stopping,
}

impl TransferError {
    /// Replaces the broken pipe that interrupted work reports with the real cause, but keeps any `LeftBehind`.
    pub fn explain(self, outcome: Error) -> Error {
        let Error::Backend { cause, .. } = outcome else { return self.into() };
        match cause.downcast().map(|boxed| *boxed) {
            Ok(Self::LeftBehind { id, removal, .. }) => Self::LeftBehind { id, cause: Box::new(self.into()), removal },
            _ => self,
        }
        .into()
    }
}

impl From<TransferError> for Error {
    fn from(error: TransferError) -> Self {
        use TransferError::*;
        let kind = match &error {
            NoImage | NoSize | OtherFilesystem | ImageAsDirectory | FilesAsBlock => ErrorKind::Invalid,
            SmallerThanImage(_) => ErrorKind::OutOfRange,
            Exists(_) | NotEmpty(_) | Superseded(_) => ErrorKind::Conflict,
            Overflow(_) => ErrorKind::Exhausted,
            NoNode
            | NotBothRoles(_)
            | Elsewhere { .. }
            | OutOfReach(_)
            | CannotRelay(_)
            | ClosedSnapshot
            | Newer(_)
            | Mounted { .. } => ErrorKind::Blocked,
            Torn(_) => ErrorKind::SourceChanged,
            Recalled(_) | Stalled(_) | HungUp => ErrorKind::Retry,
            NameUncertain { .. } | Stopping => ErrorKind::Unreachable,
            LeftBehind { .. } => ErrorKind::Internal,
        };
        Self::Backend { kind, cause: error.into() }
    }
}
