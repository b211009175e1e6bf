//! How a call to LINSTOR can fail.

use crate::volume::{self, ErrorKind, VolumeId};

pub type Result<T> = std::result::Result<T, Error>;

/// The low 15 bits of a `ret_code`.
pub mod code {
    use std::ops::RangeInclusive;

    pub const INVALID: RangeInclusive<u16> = 200..=299;
    pub const INVALID_SIZE: u16 = 206;
    pub const NOT_FOUND: RangeInclusive<u16> = 300..=399;
    pub const NO_MASTER_KEY: u16 = 312;
    /// Also the answer to deleting a group that still has definitions.
    pub const DEFINITION_EXISTS: u16 = 501;
    pub const SNAPSHOT_EXISTS: u16 = 514;
    pub const GROUP_EXISTS: u16 = 522;
    pub const REMOTE_EXISTS: u16 = 527;
    pub const NOT_UP_TO_DATE: u16 = 974;
    pub const SNAPSHOT_NOT_UP_TO_DATE: u16 = 979;
    pub const NO_SPACE: u16 = 980;
    pub const NO_SNAPSHOTS: u16 = 994;
    pub const NOT_CONNECTED: u16 = 995;
    pub const TOO_FEW_NODES: u16 = 996;
    pub const IN_USE: u16 = 997;
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    BadSetting(String),
    #[error("LINSTOR refuses the credentials ({0}); check LS_USERNAME and LS_PASSWORD, or the token or certificate")]
    BadCredentials(String),
    /// The request may or may not have taken effect.
    #[error("no LINSTOR controller gave a usable answer: {0}; check LS_CONTROLLERS, or retry")]
    NoAnswer(String),
    #[error("LINSTOR refused: {message} (code {code}){}", remedy(*code))]
    Refused { code: u16, message: String },
    #[error("LINSTOR is still {0}; retry, which picks it up where it is")]
    StillRunning(String),
    #[error("LINSTOR could not finish {0}; `linstor error-reports list` has the reason, and a retry starts afresh")]
    Failed(String),
    #[error("LINSTOR has no node {0:?}; give --node-id the name that `linstor node list` shows")]
    NoNode(String),
    #[error("the LINSTOR satellite on {node} is {status}; start it, or run the workload on another node")]
    Offline { node: String, status: String },
    #[error("no satellite that the requested topology allows could take a replica; allow other nodes")]
    NoPlace,
    #[error("the resource group {group} has another value for {property}; name another group, or change that one")]
    GroupDiffers { group: String, property: String },
    #[error("{0}")]
    LeftAlone(String),
    #[error("volume {id} has no device on {node}: {problem}; retry once it is attached there")]
    NoDevice { id: VolumeId, node: String, problem: String },
    #[error("nothing on this node shows that {path:?} is still volume {id}, and {cause}")]
    UnprovenDevice { id: VolumeId, path: String, cause: Box<Self> },
    #[error(
        "DRBD cannot make this node primary for volume {id} ({cause}): another node has it open, or this one lacks \
         quorum or an up-to-date replica; `drbdadm status` shows which"
    )]
    NotPrimary { id: VolumeId, cause: String },
    #[error("node {node} may still write to volume {id}: {evidence}")]
    NotFenced { id: VolumeId, node: String, evidence: String },
}

impl Error {
    pub fn still_filling(how: &str, target: &str) -> Self {
        let remedy = format!("if that never ends, run `linstor resource-definition delete {target}`");
        Self::StillRunning(format!("{how} {target} ({remedy})"))
    }

    pub fn has_code(&self, wanted: u16) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == wanted)
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused { code, .. } if code::NOT_FOUND.contains(code))
    }

    fn kind(&self) -> ErrorKind {
        match self {
            Self::BadSetting(_)
            | Self::BadCredentials(_)
            | Self::GroupDiffers { .. }
            | Self::LeftAlone(_)
            | Self::NotPrimary { .. }
            | Self::NotFenced { .. } => ErrorKind::Blocked,
            Self::NoAnswer(_) | Self::Offline { .. } | Self::NoDevice { .. } => ErrorKind::Unreachable,
            Self::UnprovenDevice { cause, .. } => cause.kind(),
            Self::StillRunning(_) => ErrorKind::Retry,
            Self::Failed(_) => ErrorKind::Internal,
            Self::NoNode(_) => ErrorKind::NotFound,
            Self::NoPlace => ErrorKind::Exhausted,
            Self::Refused { code, .. } => match *code {
                code::INVALID_SIZE => ErrorKind::OutOfRange,
                code::NO_SPACE | code::TOO_FEW_NODES => ErrorKind::Exhausted,
                code::IN_USE | code::NO_SNAPSHOTS => ErrorKind::Blocked,
                code::NOT_CONNECTED | code::NOT_UP_TO_DATE | code::SNAPSHOT_NOT_UP_TO_DATE => ErrorKind::Unreachable,
                other if code::INVALID.contains(&other) => ErrorKind::Invalid,
                // What is missing is a pool or node that the class names. A missing volume is noticed earlier.
                other if code::NOT_FOUND.contains(&other) => ErrorKind::Blocked,
                _ => ErrorKind::Internal,
            },
        }
    }
}

fn remedy(code: u16) -> &'static str {
    match code {
        code::TOO_FEW_NODES | code::NO_SPACE => {
            "; ask for less or for fewer replicas, and check storagePool against `linstor storage-pool list`"
        }
        code::NO_MASTER_KEY => "; run `linstor encryption create-passphrase`, or `enter-passphrase` if there is one",
        code::NO_SNAPSHOTS => "; use a thin LVM or a ZFS pool",
        code::NOT_CONNECTED => "; retry when the satellite is back",
        code::NOT_UP_TO_DATE | code::SNAPSHOT_NOT_UP_TO_DATE => "; retry when every replica is back and in sync",
        code::IN_USE => "; stop the workload using it, then retry",
        _ => "",
    }
}

/// Ignores the error of a request whose work was done already.
pub trait Tolerate {
    fn or_if(self, is_harmless: impl FnOnce(&Error) -> bool) -> Self;
}

impl Tolerate for Result<()> {
    fn or_if(self, is_harmless: impl FnOnce(&Error) -> bool) -> Self {
        self.or_else(|error| if is_harmless(&error) { Ok(()) } else { Err(error) })
    }
}

impl From<Error> for volume::Error {
    fn from(error: Error) -> Self {
        Self::Backend { kind: error.kind(), cause: error.into() }
    }
}
