//! Why a job could not finish with an object. The text ends up in an Event, so it is written for the object's owner.

use http::StatusCode;
use tonic::Code;

use crate::csi::STILL_COPYING;
use crate::kubernetes::access::describe;
use crate::volume::{self, ErrorKind};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the Kubernetes API failed: {}", describe(.0))]
    Api(Box<kube::Error>),
    #[error("{} ({:?})", .0.message(), .0.code())]
    Driver(#[from] tonic::Status),
    /// An object asks for something that cannot be done, or not yet.
    #[error("{0}")]
    Unusable(String),
}

impl Error {
    pub fn unusable(problem: impl Into<String>) -> Self {
        Self::Unusable(problem.into())
    }

    /// Someone else changed the object first. That is not worth an Event.
    pub fn is_conflict(&self) -> bool {
        self.has_status(StatusCode::CONFLICT)
    }

    /// The call ran out of time while the driver copies. That is no failure, and the next call waits on.
    pub fn is_still_copying(&self) -> bool {
        matches!(self, Self::Driver(status) if status.metadata().contains_key(STILL_COPYING))
    }

    /// The driver is still at work on this, or on something that must end first.
    pub fn is_unfinished(&self) -> bool {
        let codes = [Code::Aborted, Code::DeadlineExceeded, Code::Cancelled];
        matches!(self, Self::Driver(status) if codes.contains(&status.code()))
    }

    /// The API server is out of reach or overloaded, which says nothing of the object.
    pub fn is_api_outage(&self) -> bool {
        let Self::Api(error) = self else { return false };
        let kube::Error::Api(status) = &**error else { return true };
        status.code >= 500 || status.code == StatusCode::TOO_MANY_REQUESTS
    }

    pub fn is_not_found(&self) -> bool {
        self.has_status(StatusCode::NOT_FOUND)
    }

    fn has_status(&self, code: StatusCode) -> bool {
        matches!(self, Self::Api(error) if matches!(&**error, kube::Error::Api(status) if code == status.code))
    }
}

/// The failure in `outcome`, if the object's owner should hear of it.
pub fn worth_reporting<T>(outcome: &Result<T>) -> Option<&Error> {
    outcome.as_ref().err().filter(|error| !error.is_conflict() && !error.is_still_copying())
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Api(error.into())
    }
}

impl From<Error> for volume::Error {
    fn from(error: Error) -> Self {
        let refusals = [StatusCode::BAD_REQUEST, StatusCode::FORBIDDEN, StatusCode::UNPROCESSABLE_ENTITY];
        let kind = match &error {
            Error::Unusable(_) => ErrorKind::Blocked,
            _ if refusals.into_iter().any(|code| error.has_status(code)) => ErrorKind::Blocked,
            _ if error.is_conflict() || error.is_not_found() => ErrorKind::Retry,
            Error::Api(_) | Error::Driver(_) => ErrorKind::Unreachable,
        };
        Self::Backend { kind, cause: error.into() }
    }
}
