//! Why a job could not finish with an object. The text ends up in an Event, so it is written for the object's owner.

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

    /// Someone else changed the object first, which is no news to its owner.
    pub fn is_conflict(&self) -> bool {
        self.api_code() == Some(http::StatusCode::CONFLICT.as_u16())
    }

    pub fn is_not_found(&self) -> bool {
        self.api_code() == Some(http::StatusCode::NOT_FOUND.as_u16())
    }

    fn api_code(&self) -> Option<u16> {
        let Self::Api(error) = self else { return None };
        if let kube::Error::Api(status) = &**error { Some(status.code) } else { None }
    }
}

/// The failure in `outcome`, if the object's owner should hear of it.
pub fn worth_reporting<T>(outcome: &Result<T>) -> Option<&Error> {
    outcome.as_ref().err().filter(|error| !error.is_conflict())
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Api(error.into())
    }
}

fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => other.to_string(),
    }
}
