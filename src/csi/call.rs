//! What every call goes through: its status code, its line in the log and its count in the metrics.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tonic::body::Body;
use tonic::metadata::MetadataValue;
use tonic::{Code, Response, Status};

use crate::metrics::calls;
use crate::volume::{Error, ErrorKind, Result};

/// Longer text from a request is cut in the log and in a status, which travels in a header.
const MAX_SUBJECT_BYTES: usize = 160;
const MAX_MESSAGE_BYTES: usize = 2000;

/// Marks a refusal after which the caller may forget the request. No status code says that much.
pub const NOTHING_MADE: &str = "stowage-nothing-made";
/// Marks an answer that is no failure: the copy goes on, and a repeat of the call waits for it.
pub const STILL_COPYING: &str = "stowage-still-copying";

const ARRIVAL_TIME: Duration = Duration::from_secs(10);

tokio::task_local! {
    static REACHED_HANDLER: Cell<bool>;
}

pub type Answer<T> = std::result::Result<Response<T>, Status>;

fn code(kind: ErrorKind) -> Code {
    match kind {
        ErrorKind::Invalid => Code::InvalidArgument,
        ErrorKind::OutOfRange => Code::OutOfRange,
        ErrorKind::NotFound => Code::NotFound,
        ErrorKind::Conflict => Code::AlreadyExists,
        ErrorKind::Retry => Code::Aborted,
        ErrorKind::Exhausted => Code::ResourceExhausted,
        ErrorKind::Blocked | ErrorKind::SourceChanged => Code::FailedPrecondition,
        ErrorKind::Unreachable => Code::Unavailable,
        ErrorKind::Damaged => Code::DataLoss,
        ErrorKind::NotOffered => Code::Unimplemented,
        ErrorKind::Internal => Code::Internal,
    }
}

fn status(error: Error) -> Status {
    let mut status = Status::new(code(error.kind()), cut(&error.to_string(), MAX_MESSAGE_BYTES));
    if error.proves_absence() {
        status.metadata_mut().insert(NOTHING_MADE, MetadataValue::from_static("true"));
    }
    if matches!(error, Error::StillCopying(_) | Error::StillShipping(_)) {
        status.metadata_mut().insert(STILL_COPYING, MetadataValue::from_static("true"));
    }
    status
}

/// A call is logged when it is dropped, even if its caller hung up. Only the request's subject, a
/// name or an id, is logged: the rest may hold secrets.
pub struct Call {
    method: &'static str,
    subject: Option<String>,
    started: Instant,
    outcome: Status,
}

impl Call {
    pub fn new(method: &'static str) -> Self {
        let _ = REACHED_HANDLER.try_with(|reached| reached.set(true));
        calls::began(method);
        let outcome = Status::cancelled("the caller hung up; a change that had begun runs to its end");
        Self { method, subject: None, started: Instant::now(), outcome }
    }

    pub fn on(method: &'static str, subject: &str) -> Self {
        let mut call = Self::new(method);
        call.subject = Some(cut(subject, MAX_SUBJECT_BYTES).to_owned());
        call
    }

    pub async fn run<T>(mut self, work: impl Future<Output = Result<T>>) -> Answer<T> {
        let answer = work.await.map(Response::new).map_err(status);
        self.outcome = answer.as_ref().err().cloned().unwrap_or_else(|| Status::ok(""));
        answer
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let (method, subject, code) = (self.method, self.subject.as_deref(), self.outcome.code());
        let took = self.started.elapsed();
        calls::ended(method, code, took);
        // A wider number would be a string in JSON.
        let ms = u64::try_from(took.as_millis()).unwrap_or(u64::MAX);
        if code == Code::Ok {
            tracing::info!(%method, subject, ?code, ms, "call answered");
        } else if self.outcome.metadata().contains_key(STILL_COPYING) {
            tracing::info!(%method, subject, ?code, ms, progress = self.outcome.message(), "call answered");
        } else {
            tracing::warn!(%method, subject, ?code, ms, error = self.outcome.message(), "call failed");
        }
    }
}

/// Logs a call that is refused before any handler sees it, such as one that is too large or has no service. Refuses
/// one whose request never arrives, which would keep its slot and hold up a shutdown.
pub async fn watch_until_handled(
    path: &str,
    response: impl Future<Output = http::Response<Body>>,
) -> http::Response<Body> {
    let logged = async {
        let mut response = std::pin::pin!(response);
        let response = match tokio::time::timeout(ARRIVAL_TIME, &mut response).await {
            Ok(response) => response,
            Err(_) if REACHED_HANDLER.with(Cell::get) => response.await,
            Err(_) => Status::deadline_exceeded("the request's message did not arrive; send it again").into_http(),
        };
        if let Some(status) = Status::from_header_map(response.headers()).filter(|_| !REACHED_HANDLER.with(Cell::get)) {
            calls::refused(status.code());
            let method = cut(path.rsplit('/').next().unwrap_or(path), MAX_SUBJECT_BYTES);
            tracing::warn!(%method, code = ?status.code(), error = status.message(), "call refused");
        }
        response
    };
    REACHED_HANDLER.scope(Cell::new(false), logged).await
}

fn cut(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}
