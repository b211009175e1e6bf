//! The refusals that come of moving.

use std::path::PathBuf;

use crate::volume::{Error, ErrorKind, Name, NodeLabel};

#[derive(Debug, thiserror::Error)]
pub enum MoveError {
    #[error("{id} is being moved to {to}; wait for that, or cancel it with `stowage volume move {id} --cancel`")]
    Moving { id: String, to: String },
    #[error("{id} has moved to node {to}, and has the id {new_id} now; use that id")]
    Moved { id: String, to: NodeLabel, new_id: String },
    #[error("{id} may have moved to another node, so retry when that answers: {cause}")]
    MayHaveMoved { id: String, cause: Box<Error> },
    #[error(
        "node {0} is being evacuated, and takes no volume; choose another, or run `stowage node evacuate {0} --cancel`"
    )]
    Evacuating(NodeLabel),
    #[error("node {node} has another volume or snapshot named {name:?}; delete one of the two")]
    Namesake { node: NodeLabel, name: Name },
    #[error("node {0} has taken over already, so the move can only finish; move the volume back afterwards")]
    TooLate(NodeLabel),
    #[error("no node is named {0}; see `stowage node list`")]
    NoSuchNode(NodeLabel),
    #[error("node {0} runs a release that cannot move volumes; upgrade it first")]
    OldRelease(NodeLabel),
    #[error("the move has gone on meanwhile; see `stowage volume list`")]
    OtherPhase,
    #[error("the source's node has sent nothing to copy; retry")]
    NothingSent,
    #[error("a newer release has made this volume; upgrade the node that is to have it first")]
    NewerFormat,
    #[error("the note of a move, {0:?}, cannot be read ({1}); run the release that wrote it")]
    BadNote(PathBuf, serde_json::Error),
    #[error("a copy between nodes ended unexpectedly; retry, and report this as a bug")]
    Panicked,
}

impl From<MoveError> for Error {
    fn from(error: MoveError) -> Self {
        let kind = match error {
            MoveError::Moving { .. }
            | MoveError::MayHaveMoved { .. }
            | MoveError::OtherPhase
            | MoveError::NothingSent => ErrorKind::Retry,
            MoveError::Moved { .. }
            | MoveError::TooLate(_)
            | MoveError::NoSuchNode(_)
            | MoveError::OldRelease(_)
            | MoveError::NewerFormat => ErrorKind::Blocked,
            MoveError::Evacuating(_) => ErrorKind::Exhausted,
            MoveError::Namesake { .. } => ErrorKind::Conflict,
            MoveError::BadNote(..) => ErrorKind::Damaged,
            MoveError::Panicked => ErrorKind::Internal,
        };
        Self::Backend { kind, cause: error.into() }
    }
}
