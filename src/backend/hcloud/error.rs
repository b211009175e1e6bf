//! How a call to Hetzner can fail.

use crate::volume::{self, ErrorKind};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the Hetzner API refuses the token ({0}); put a Read & Write token of the project in HCLOUD_TOKEN")]
    BadToken(String),
    #[error("the Hetzner API token {0}; put a Read & Write token of the project in HCLOUD_TOKEN or HCLOUD_TOKEN_FILE")]
    NoToken(String),
    #[error(
        "the token seems to be for another project, as {0}; give a token of the cluster's project, or if the \
         controller runs outside that, set HCLOUD_SERVER_ID to one of its servers"
    )]
    OtherProject(String),
    #[error(
        "the import of volume {0} did not finish, but something else may have used it since; delete it, or to keep it, \
         remove its label {label}",
        label = super::marks::IMPORTING
    )]
    ImportInDoubt(u64),
    /// The API did nothing, and says why.
    #[error("the Hetzner API refused: {message} ({code}){}", remedy(code))]
    Refused { code: String, message: String },
    /// The request may or may not have taken effect.
    #[error("the Hetzner API gave no usable answer: {0}; retry")]
    NoAnswer(String),
    #[error("Hetzner's action {command} failed: {message} ({code}); retry")]
    ActionFailed { command: String, code: String, message: String },
    #[error("Hetzner is still working on {0}; retry, which picks it up where it is")]
    StillRunning(String),
    #[error(
        "cannot find out {what}: {cause}; on a server that is not Hetzner's, or without its metadata service, set {fix}"
    )]
    Unidentified { what: &'static str, cause: String, fix: &'static str },
    #[error("server {0} does not exist in the token's project; check the node's id and the token")]
    NoServer(String),
    #[error("server {0} has all the {max} volumes that it can; run the workload on another", max = super::VOLUMES_PER_SERVER)]
    ServerFull(u64),
    #[error("the disk of volume {id} {problem}; retry once the volume is attached to this server")]
    NoDisk { id: u64, problem: String },
}

impl Error {
    pub fn has_code(&self, wanted: &str) -> bool {
        matches!(self, Self::Refused { code, .. } if code == wanted)
    }

    fn kind(&self) -> ErrorKind {
        match self {
            Self::BadToken(_)
            | Self::NoToken(_)
            | Self::OtherProject(_)
            | Self::ImportInDoubt(_)
            | Self::Unidentified { .. } => ErrorKind::Blocked,
            Self::NoAnswer(_) | Self::StillRunning(_) | Self::NoDisk { .. } => ErrorKind::Unreachable,
            Self::NoServer(_) => ErrorKind::NotFound,
            Self::ServerFull(_) => ErrorKind::Exhausted,
            Self::Refused { code, message } | Self::ActionFailed { code, message, .. } => match code.as_str() {
                "invalid_input" if message.contains("'size'") => ErrorKind::OutOfRange,
                "invalid_input" => ErrorKind::Invalid,
                "not_found" => ErrorKind::NotFound,
                "resource_limit_exceeded" | "limit_exceeded_error" | "no_space_left_in_location" => {
                    ErrorKind::Exhausted
                }
                "protected" | "resource_locked" | "volume_already_attached" => ErrorKind::Blocked,
                "locked" | "conflict" | "rate_limit_exceeded" | "maintenance" | "resource_unavailable" => {
                    ErrorKind::Unreachable
                }
                _ => ErrorKind::Internal,
            },
        }
    }
}

fn remedy(code: &str) -> &'static str {
    match code {
        "locked" | "conflict" => "; another action is running, so retry",
        "rate_limit_exceeded" => "; the project has used up its requests for now, so retry",
        "resource_locked" => "; ask Hetzner's support to unlock it",
        "protected" => "; lift the volume's delete protection",
        "resource_limit_exceeded" => "; delete volumes, or ask Hetzner to raise the project's limit",
        "no_space_left_in_location" => "; ask for less, or for another location",
        _ => "",
    }
}

impl From<Error> for volume::Error {
    fn from(error: Error) -> Self {
        Self::Backend { kind: error.kind(), cause: error.into() }
    }
}
