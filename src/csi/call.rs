//! What every call goes through: its status code and its line in the log.

use std::time::Instant;

use tonic::{Code, Response, Status};

use crate::volume::{ErrorKind, Result};

/// Longer text from a request is cut in the log and in a status, which travels in a header.
const MAX_SUBJECT_BYTES: usize = 160;
const MAX_MESSAGE_BYTES: usize = 2000;

pub type Answer<T> = std::result::Result<Response<T>, Status>;

fn code(kind: ErrorKind) -> Code {
    match kind {
        ErrorKind::Invalid => Code::InvalidArgument,
        ErrorKind::OutOfRange => Code::OutOfRange,
        ErrorKind::NotFound => Code::NotFound,
        ErrorKind::Conflict => Code::AlreadyExists,
        ErrorKind::Retry => Code::Aborted,
        ErrorKind::Exhausted => Code::ResourceExhausted,
        ErrorKind::Blocked => Code::FailedPrecondition,
        ErrorKind::Unreachable => Code::Unavailable,
        ErrorKind::Damaged => Code::DataLoss,
        ErrorKind::Internal => Code::Internal,
    }
}

/// Logs itself when dropped, so a call whose caller hung up has its line too. Of the request only the subject, a
/// name or an id, is logged: the rest may hold secrets.
pub struct Call {
    method: &'static str,
    subject: Option<String>,
    started: Instant,
    outcome: Status,
}

impl Call {
    pub fn new(method: &'static str) -> Self {
        let outcome = Status::cancelled("the caller hung up; a change that had begun runs to its end");
        Self { method, subject: None, started: Instant::now(), outcome }
    }

    pub fn on(method: &'static str, subject: &str) -> Self {
        let mut call = Self::new(method);
        call.subject = Some(cut(subject, MAX_SUBJECT_BYTES).to_owned());
        call
    }

    pub async fn run<T>(mut self, work: impl Future<Output = Result<T>>) -> Answer<T> {
        let answer = work.await.map(Response::new);
        let answer =
            answer.map_err(|error| Status::new(code(error.kind()), cut(&error.to_string(), MAX_MESSAGE_BYTES)));
        self.outcome = answer.as_ref().err().cloned().unwrap_or_else(|| Status::ok(""));
        answer
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let (method, subject, code) = (self.method, self.subject.as_deref(), self.outcome.code());
        let ms = self.started.elapsed().as_millis();
        if code == Code::Ok {
            tracing::info!(%method, subject, ?code, ms);
        } else {
            tracing::warn!(%method, subject, ?code, ms, error = self.outcome.message());
        }
    }
}

fn cut(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}
