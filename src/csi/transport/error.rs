//! Why stowage cannot serve on an endpoint, and what the operator can do about it.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the endpoint {endpoint:?} {problem}; give a Unix socket, such as unix:///run/stowage/csi.sock")]
    Endpoint { endpoint: String, problem: &'static str },
    #[error("another process is serving on {path:?}; stop it, or choose another endpoint")]
    InUse { path: PathBuf },
    #[error("{path:?} exists and is not a socket; move it away, or choose another endpoint")]
    NotASocket { path: PathBuf },
    #[error("cannot {action} {path:?}: {cause}; {}", remedy(cause))]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("the gRPC server failed: {0}")]
    Server(#[from] tonic::transport::Error),
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::PermissionDenied => "run stowage as root, or choose an endpoint in a folder of your own",
        io::ErrorKind::InvalidFilename => "choose a shorter name for the socket",
        _ => "choose an endpoint in a folder that stowage can write to",
    }
}
