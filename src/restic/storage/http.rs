//! Requests to a repository's server, repeated while they fail in a way that may pass.

use std::io::Read;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use backon::BlockingRetryable;
use bytes::Bytes;
use reqwest::blocking::{Client, ClientBuilder, RequestBuilder};
use reqwest::header::{HeaderMap, RANGE};
use reqwest::{Certificate, StatusCode};

use crate::http::{backoff, client, explain};
use crate::restic::Location;
use crate::settings::variable;
use crate::volume::{BackupError, Error, Result};

const CONNECT_TIME: Duration = Duration::from_secs(5);
/// For an answer to begin, and for each part of it.
const SILENCE: Duration = Duration::from_secs(60);
/// An upload may take as long as it would at this many bytes a second.
const SLOWEST_UPLOAD: u64 = 16 << 10;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(20);
/// A wrong address must fail at once, and a server that has answered gets about two minutes to come back.
const RETRIES_AT_FIRST: usize = 2;
const RETRIES: usize = 9;

pub struct Http {
    client: Client,
    place: String,
    has_answered: AtomicBool,
}

pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Http {
    pub fn new(location: &Location) -> Result<Self> {
        let refused = |problem| BackupError::Refused { place: location.to_string(), problem };
        let mut builder = client().connect_timeout(CONNECT_TIME);
        if let Some(path) = variable("RESTIC_CACERT") {
            let found = crate::host::files::read_text(&path).ok();
            let found = found.and_then(|pem| Certificate::from_pem_bundle(pem.as_bytes()).ok());
            let problem = || {
                refused(format!("RESTIC_CACERT names {path:?}, which holds no certificate; give a PEM file in UTF-8"))
            };
            builder = builder.tls_certs_merge(found.filter(|all| !all.is_empty()).ok_or_else(problem)?);
        }
        let client = ClientBuilder::from(builder).timeout(SILENCE).build().map_err(|error| refused(explain(error)))?;
        Ok(Self { client, place: location.to_string(), has_answered: false.into() })
    }

    pub fn refused(&self, problem: impl Into<String>) -> Error {
        BackupError::Refused { place: self.place.clone(), problem: problem.into() }.into()
    }

    /// Gives any answer that another try would not change.
    pub fn send(&self, request: impl Fn(&Client) -> RequestBuilder) -> Result<Answer> {
        let attempt = || {
            let mut response = request(&self.client).send().map_err(explain)?;
            let (status, mut body) = (response.status(), Vec::new());
            if status.is_server_error()
                || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status)
            {
                return Err(format!("it answers {status}"));
            }
            // The cause is left out, since it may quote the URL.
            response.read_to_end(&mut body).map_err(|_| "its answer broke off".to_owned())?;
            Ok(Answer { status, headers: std::mem::take(response.headers_mut()), body: body.into() })
        };
        let retries = if self.has_answered.load(Relaxed) { RETRIES } else { RETRIES_AT_FIRST };
        let answer =
            attempt.retry(backoff(FIRST_PAUSE, LONGEST_PAUSE).with_max_times(retries)).sleep(std::thread::sleep).call();
        let answer = answer.map_err(|cause| BackupError::Unreachable { place: self.place.clone(), cause })?;
        self.has_answered.store(true, Relaxed);
        Ok(answer)
    }

    /// A read beyond the file's end gives no bytes.
    pub fn get(&self, range: Option<Range<u32>>, request: impl Fn(&Client) -> RequestBuilder) -> Result<Answer> {
        let Some(Range { start, end }) = range else { return self.send(request) };
        let answer =
            self.send(|client| request(client).header(RANGE, format!("bytes={start}-{}", end.saturating_sub(1))))?;
        let within = |offset: u32| answer.body.len().min(offset as usize);
        Ok(match answer.status {
            StatusCode::OK => Answer { body: answer.body.slice(within(start)..within(end)), ..answer },
            StatusCode::RANGE_NOT_SATISFIABLE => Answer { status: StatusCode::OK, body: Bytes::new(), ..answer },
            _ => answer,
        })
    }

    pub fn upload(&self, content: &Bytes, request: impl Fn(&Client) -> RequestBuilder) -> Result<Answer> {
        let time = SILENCE + Duration::from_secs(content.len() as u64 / SLOWEST_UPLOAD);
        self.send(|client| request(client).body(content.clone()).timeout(time))
    }
}
