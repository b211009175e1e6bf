//! How a command fails: a message for a person, and an exit code for a script.

use std::error::Error;
use std::process::ExitCode;

use tonic::{Code, Status};

use crate::settings::Result;

pub const EXIT_CODES: &str = "\
Exit codes:
  0  done
  1  failed, or status or doctor found a fault
  2  bad arguments
  3  no such volume, snapshot or backup
  4  refused as things stand: in use, name taken, no room, or not confirmed
  5  the driver, a node or the backend cannot be reached; try again";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Failed = 1,
    Usage = 2,
    NotFound = 3,
    Refused = 4,
    Unreachable = 5,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub exit: Exit,
    message: String,
}

impl Failure {
    pub fn new(exit: Exit, message: impl Into<String>) -> Self {
        Self { exit, message: message.into() }
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        if status.source().is_some() {
            return Self::new(Exit::Unreachable, "the driver stopped answering; see its log, then run this again");
        }
        let exit = match status.code() {
            Code::InvalidArgument | Code::OutOfRange => Exit::Usage,
            Code::NotFound => Exit::NotFound,
            Code::AlreadyExists | Code::FailedPrecondition | Code::ResourceExhausted | Code::Aborted => Exit::Refused,
            Code::Unavailable => Exit::Unreachable,
            Code::Unimplemented if status.message().is_empty() => {
                let problem = "this driver does not serve that call; check its --mode, and that it is up to date";
                return Self::new(Exit::Refused, problem);
            }
            _ => Exit::Failed,
        };
        Self::new(exit, status.message())
    }
}

pub fn report(error: Box<dyn Error>) -> ExitCode {
    let failure =
        error.downcast::<Failure>().map(|failure| *failure).unwrap_or_else(|other| match other.downcast::<Status>() {
            Ok(status) => Failure::from(*status),
            Err(other) => Failure::new(Exit::Failed, other.to_string()),
        });
    eprintln!("stowage: {failure}");
    ExitCode::from(failure.exit as u8)
}

/// The command is sound, but cannot be carried out as things stand.
pub fn refuse<T>(problem: impl Into<String>) -> Result<T> {
    Err(Failure::new(Exit::Refused, problem).into())
}

pub fn bad_arguments<T>(problem: impl Into<String>) -> Result<T> {
    Err(Failure::new(Exit::Usage, problem).into())
}

pub fn is_not_found(error: &(dyn Error + 'static)) -> bool {
    error.downcast_ref().is_some_and(|failure: &Failure| failure.exit == Exit::NotFound)
}
