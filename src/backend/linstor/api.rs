//! HTTP requests to whichever LINSTOR controller answers.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use reqwest::{Client, Method, StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::Instant;

use super::connection::{Certificates, Connection, RateLimit};
use super::error::{Error, Result, Tolerate};
use crate::http;
use crate::metrics::requests::{Outcome, Sent};
use crate::volume::Mutex;

const READ_TIME: Duration = Duration::from_secs(20);
/// To list the backups in a bucket, LINSTOR reads a file for each.
const BUCKET_TIME: Duration = Duration::from_secs(120);
/// LINSTOR answers a change when the satellites have made it, which can include mkfs.
const CHANGE_TIME: Duration = Duration::from_secs(600);

/// The segments after `/v1`. Each is escaped, so no name can reach another endpoint.
pub type Path<'a> = &'a [&'a str];
pub type Query<'a> = &'a [(&'a str, &'a str)];

pub struct Api {
    connection: Connection,
    client: Mutex<(Certificates, Client)>,
    /// The controller that answered last.
    current: AtomicUsize,
    /// The time by which the rate limit would have allowed all requests so far.
    caught_up: Mutex<Instant>,
}

impl Api {
    pub fn new(connection: Connection) -> Result<Self> {
        connection.bearer_token()?;
        let certificates = connection.certificates()?;
        let client = connection.client(&certificates).map(|client| Mutex::new((certificates, client)))?;
        Ok(Self { connection, client, current: 0.into(), caught_up: Mutex::new(Instant::now()) })
    }

    pub(super) async fn get<T: DeserializeOwned>(&self, path: Path<'_>, query: Query<'_>) -> Result<T> {
        decode(path, &self.request(Method::GET, path, query, None).await?)
    }

    /// For a question that LINSTOR takes as a POST.
    pub(super) async fn ask<T: DeserializeOwned>(&self, path: Path<'_>, body: Value) -> Result<T> {
        decode(path, &self.request(Method::POST, path, &[], Some(&body)).await?)
    }

    /// Gives the name that LINSTOR chose for the object of this kind that it made.
    pub(super) async fn post_making(&self, kind: &str, path: Path<'_>, body: Value) -> Result<Option<String>> {
        let messages: Vec<Message> = self.ask(path, body).await?;
        let name = messages.iter().find_map(|message| message.obj_refs.get(kind).cloned());
        refusal(Reply::Messages(messages)).map_or(Ok(name), Err)
    }

    /// Gives `None` only if LINSTOR itself says so. A proxy's bare 404 says nothing about a volume.
    pub(super) async fn find<T: DeserializeOwned>(&self, path: Path<'_>) -> Result<Option<T>> {
        match self.get(path, &[]).await {
            Err(error) if error.is_not_found() => Ok(None),
            other => other.map(Some),
        }
    }

    pub(super) async fn post(&self, path: Path<'_>, body: Value) -> Result<()> {
        self.change(Method::POST, path, &[], Some(&body)).await
    }

    pub(super) async fn put(&self, path: Path<'_>, body: Value) -> Result<()> {
        self.change(Method::PUT, path, &[], Some(&body)).await
    }

    /// Succeeds for what is gone already.
    pub(super) async fn delete(&self, path: Path<'_>, query: Query<'_>) -> Result<()> {
        self.change(Method::DELETE, path, query, None).await.or_if(Error::is_not_found)
    }

    async fn change(&self, method: Method, path: Path<'_>, query: Query<'_>, body: Option<&Value>) -> Result<()> {
        let reply = self.request(method, path, query, body).await?;
        // LINSTOR may send the status first and fail afterwards, which leaves the body cut short.
        let reply = serde_json::from_slice(&reply).map_err(|_| Error::NoAnswer("the reply was cut short".into()))?;
        refusal(reply).map_or(Ok(()), Err)
    }

    /// A change goes to the next controller only if it cannot have reached this one.
    async fn request(&self, method: Method, path: Path<'_>, query: Query<'_>, body: Option<&Value>) -> Result<Bytes> {
        let (controllers, first) = (&self.connection.controllers, self.current.load(Ordering::Relaxed));
        let mut failures = Vec::new();
        for (index, controller) in controllers.iter().enumerate().cycle().skip(first).take(controllers.len()) {
            let time = match (&method, path) {
                (&Method::GET, ["remotes", _, "backups"]) => BUCKET_TIME,
                (&Method::GET, _) => READ_TIME,
                _ => CHANGE_TIME,
            };
            let request = self.client()?.request(method.clone(), url(controller, path)).query(query).timeout(time);
            let request = self.connection.authorize(body.into_iter().fold(request, |to, body| to.json(body)))?;
            self.throttle().await;
            let sent = Sent::now(&method);
            let exchange = async {
                let response = request.send().await?;
                Ok::<_, reqwest::Error>((response.status(), response.bytes().await?))
            };
            let (was_sent, problem) = match exchange.await {
                Ok((status, reply)) => match interpret(status, reply) {
                    Some(answer) => {
                        sent.end(classify(&answer));
                        return answer;
                    }
                    None => (true, format!("status {status}")),
                },
                Err(error) => (!error.is_connect(), http::explain(error)),
            };
            failures.push(format!("{} ({problem})", controller.origin().ascii_serialization()));
            self.current.store((index + 1) % controllers.len(), Ordering::Relaxed);
            if was_sent && method != Method::GET {
                break;
            }
        }
        Err(Error::NoAnswer(failures.join(", ")))
    }

    /// The client is rebuilt when a certificate has been replaced.
    fn client(&self) -> Result<Client> {
        let certificates = self.connection.certificates()?;
        let mut held = self.client.lock();
        if held.0 != certificates {
            let client = self.connection.client(&certificates)?;
            *held = (certificates, client);
        }
        Ok(held.1.clone())
    }

    async fn throttle(&self) {
        let Some(RateLimit { interval, burst }) = self.connection.rate_limit else { return };
        let backlog = {
            let (mut caught_up, now) = (self.caught_up.lock(), Instant::now());
            *caught_up = now.max(*caught_up) + interval;
            *caught_up - now
        };
        tokio::time::sleep(backlog.saturating_sub(interval.saturating_mul(burst))).await;
    }
}

fn decode<T: DeserializeOwned>(path: Path<'_>, body: &[u8]) -> Result<T> {
    let malformed = |error| Error::NoAnswer(format!("the reply for {} is not LINSTOR's ({error})", path.join("/")));
    serde_json::from_slice(body).map_err(malformed)
}

fn url(controller: &Url, path: Path<'_>) -> Url {
    let mut url = controller.clone();
    if let Ok(mut segments) = url.path_segments_mut() {
        segments.pop_if_empty().push("v1").extend(path);
    }
    url
}

#[derive(Deserialize)]
struct Message {
    ret_code: i64,
    #[serde(default)]
    message: String,
    cause: Option<String>,
    #[serde(default)]
    obj_refs: BTreeMap<String, String>,
}

/// The reply to a change. Only a clone gets the second form.
#[derive(Deserialize)]
#[serde(untagged)]
enum Reply {
    Messages(Vec<Message>),
    Wrapped {
        #[serde(default)]
        messages: Vec<Message>,
    },
}

/// `None` if the answer is not LINSTOR's. The status says little: "already exists" is a 500.
fn interpret(status: StatusCode, body: Bytes) -> Option<Result<Bytes>> {
    if status.is_success() {
        Some(Ok(body))
    } else if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
        Some(Err(Error::BadCredentials(status.to_string())))
    } else {
        refusal(serde_json::from_slice(&body).ok()?).map(Err)
    }
}

fn classify(answer: &Result<Bytes>) -> Outcome {
    match answer {
        Ok(_) => Outcome::Ok,
        Err(Error::BadCredentials(_)) => Outcome::Unauthorized,
        Err(_) => Outcome::Refused,
    }
}

fn refusal(reply: Reply) -> Option<Error> {
    const ERROR_BITS: u64 = 0b11 << 62;
    let (Reply::Messages(messages) | Reply::Wrapped { messages }) = reply;
    let first = messages.into_iter().find(|one| one.ret_code.cast_unsigned() & ERROR_BITS == ERROR_BITS)?;
    let text = [first.message, first.cause.unwrap_or_default()].join(" ");
    let message = text.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(500).collect();
    Some(Error::Refused { code: (first.ret_code & 0x7fff) as u16, message })
}
