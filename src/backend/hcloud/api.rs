//! HTTP requests to the Hetzner API: the token, the rate limit, and the retries that are safe.

use std::collections::BTreeMap;
use std::sync::MutexGuard;
use std::time::Duration;

use backon::Retryable;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use reqwest::{Client, Method, Response, StatusCode};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;
use tokio::time::Instant;

use super::error::{Error, Result};
use super::model::{Action, Problem, Reply, Server, Volume};
use crate::http::{self, Secret};
use crate::metrics::requests::{self, Outcome, Sent};
use crate::volume::Mutex;

const REQUEST_TIME: Duration = Duration::from_secs(15);
const PAGE_SIZE: &str = "50";
const TRIES: usize = 5;
const TOKEN_CHECK_INTERVAL: Duration = Duration::from_secs(10);
const TOKEN_CHECK_TIME: Duration = Duration::from_secs(2);
/// The limit refills by one request a second.
const REFILL: Duration = Duration::from_secs(1);
/// With fewer requests left than this, they go out no faster than they are refilled.
const LOW_REMAINING: i64 = 20;

struct State {
    /// No request goes out before this. It is shared, since the limit is the project's.
    next_slot: Instant,
    is_low: bool,
    /// What the last answer showed of the token.
    token_state: Option<Result<()>>,
    next_token_check: Instant,
}

pub struct Api {
    client: Client,
    endpoint: String,
    token: Secret,
    state: Mutex<State>,
    requests: Family<[(&'static str, String); 3], Counter>,
    remaining: Gauge,
}

impl Api {
    pub fn new(endpoint: &str, token: Secret, metrics: &mut Registry) -> Result<Self> {
        read_token(&token)?;
        let client =
            http::client().timeout(REQUEST_TIME).build().map_err(|error| Error::NoAnswer(http::explain(error)))?;
        let now = Instant::now();
        let state = Mutex::new(State { next_slot: now, is_low: false, token_state: None, next_token_check: now });
        let (requests, remaining) = (Family::default(), Gauge::default());
        // The upstream driver's name, for the dashboards that users have.
        metrics.register("hcloud_api_requests", "Requests to the Hetzner API", requests.clone());
        let help = "Requests that the project has left";
        metrics.register("stowage_hcloud_rate_limit_remaining", help, remaining.clone());
        Ok(Self { client, endpoint: endpoint.trim_end_matches('/').to_owned(), token, state, requests, remaining })
    }

    /// Sends a request only until the token has been accepted, and at most one per `TOKEN_CHECK_INTERVAL`. An outage is
    /// not the driver's fault, so it counts as success.
    pub async fn check_token(&self) -> Result<()> {
        read_token(&self.token)?;
        if self.begin_token_check() {
            let query = [("per_page", "1".into())];
            let _ = tokio::time::timeout(TOKEN_CHECK_TIME, self.send(Method::GET, "volumes", &query, None)).await;
        }
        self.state().token_state.clone().unwrap_or(Ok(()))
    }

    fn begin_token_check(&self) -> bool {
        let (mut state, now) = (self.state(), Instant::now());
        let is_due = !matches!(state.token_state, Some(Ok(()))) && state.next_token_check <= now;
        if is_due {
            state.next_token_check = now + TOKEN_CHECK_INTERVAL;
        }
        is_due
    }

    pub async fn volume(&self, id: u64) -> Result<Option<Volume>> {
        self.find(&format!("volumes/{id}"), &[]).await?.map(|reply| required(reply.volume)).transpose()
    }

    pub async fn volume_named(&self, name: &str) -> Result<Option<Volume>> {
        let found = required(self.get("volumes", &[("name", name.into())]).await?.volumes)?;
        Ok(found.into_iter().find(|volume| volume.name == name))
    }

    pub async fn running_actions(&self, volume: u64) -> Result<Vec<Action>> {
        let reply = self.find(&format!("volumes/{volume}/actions"), &[("status", "running".into())]).await?;
        reply.map_or(Ok(Vec::new()), |reply| required(reply.actions))
    }

    /// All that has been done to the volume. `None` if that is too much for one page.
    pub async fn history(&self, volume: u64) -> Result<Option<Vec<Action>>> {
        let reply = self.get(&format!("volumes/{volume}/actions"), &[("per_page", PAGE_SIZE.into())]).await?;
        reply.next_page().is_none().then(|| required(reply.actions)).transpose()
    }

    /// Sorted by id. Pages are read from last to first, since a deletion moves volumes to earlier pages.
    pub async fn volumes(&self) -> Result<impl Iterator<Item = Volume> + use<>> {
        let page = async |number: u64| {
            let query = [("sort", "id:asc".into()), ("per_page", PAGE_SIZE.into()), ("page", number.to_string())];
            self.get("volumes", &query).await
        };
        let first = page(1).await?;
        let mut found = Vec::new();
        if first.next_page().is_none() {
            found = required(first.volumes)?;
        } else {
            for number in (1..=required(first.last_page())?).rev() {
                found.extend(required(page(number).await?.volumes)?);
            }
        }
        Ok(found.into_iter().map(|one| (one.id, one)).collect::<BTreeMap<_, _>>().into_values())
    }

    pub async fn server(&self, id: u64) -> Result<Option<Server>> {
        self.find(&format!("servers/{id}"), &[]).await?.map(|reply| required(reply.server)).transpose()
    }

    pub async fn server_named(&self, name: &str) -> Result<Option<Server>> {
        Ok(required(self.get("servers", &[("name", name.into())]).await?.servers)?.pop())
    }

    /// Gives `None` only if the API itself says so. A proxy's bare 404 says nothing about a volume.
    async fn find(&self, path: &str, query: &[(&str, String)]) -> Result<Option<Reply>> {
        match self.get(path, query).await {
            Err(error) if error.has_code("not_found") => Ok(None),
            other => other.map(Some),
        }
    }

    pub async fn get(&self, path: &str, query: &[(&str, String)]) -> Result<Reply> {
        self.request(Method::GET, path, query).await
    }

    /// Never retried here: the caller must look again first, since a detach does not name the server that it means.
    pub async fn post(&self, path: &str, body: Value) -> Result<Reply> {
        self.send(Method::POST, path, &[], Some(&body)).await
    }

    pub async fn put(&self, path: &str, body: Value) -> Result<Reply> {
        self.send(Method::PUT, path, &[], Some(&body)).await
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        self.request(Method::DELETE, path, &[]).await.map(drop)
    }

    async fn request(&self, method: Method, path: &str, query: &[(&str, String)]) -> Result<Reply> {
        let pauses = http::backoff(Duration::from_millis(500), Duration::from_secs(8)).with_max_times(TRIES - 1);
        let is_transient = |error: &Error| error.has_code("rate_limit_exceeded") || matches!(error, Error::NoAnswer(_));
        (|| self.send(method.clone(), path, query, None)).retry(pauses).when(is_transient).await
    }

    async fn send(&self, method: Method, path: &str, query: &[(&str, String)], body: Option<&Value>) -> Result<Reply> {
        let token = read_token(&self.token)?;
        let request = self.client.request(method.clone(), format!("{}/{path}", self.endpoint)).query(query);
        let request = body.into_iter().fold(request, |request, body| request.json(body));
        self.wait_for_slot().await;
        let sent = Sent::now(&method);
        let lost = |error| Error::NoAnswer(http::explain(error));
        let response = request.bearer_auth(token.expose_secret()).send().await.map_err(lost)?;
        let status = response.status();
        self.record(&method, path, &response);
        let outcome = interpret(status, &response.bytes().await.map_err(lost)?, token.expose_secret());
        sent.end(classify(&outcome));
        match &outcome {
            Ok(_) => self.state().token_state = Some(Ok(())),
            Err(error @ Error::BadToken(_)) => self.state().token_state = Some(Err(error.clone())),
            Err(_) => {}
        }
        outcome
    }

    async fn wait_for_slot(&self) {
        loop {
            let slot = {
                let mut state = self.state();
                if !state.is_low || state.next_slot <= Instant::now() {
                    state.next_slot = Instant::now() + REFILL;
                    return;
                }
                state.next_slot
            };
            tokio::time::sleep_until(slot).await;
        }
    }

    fn record(&self, method: &Method, path: &str, response: &Response) {
        let status = response.status();
        let number = |header: &str| response.headers().get(header)?.to_str().ok()?.parse::<i64>().ok();
        if let Some(limit) = number("ratelimit-limit") {
            requests::note_hcloud_rate_limit(limit);
        }
        let remaining = number("ratelimit-remaining");
        if let Some(remaining) = remaining.or((status == StatusCode::TOO_MANY_REQUESTS).then_some(0)) {
            self.remaining.set(remaining);
            self.state().is_low = remaining < LOW_REMAINING;
        }
        tracing::debug!(%method, path, %status, remaining, "asked the Hetzner API");
        let parts =
            path.split('/').map(|part| if part.parse::<u64>().is_ok() { "/-".into() } else { format!("/{part}") });
        let labels = [
            ("code", status.as_str().into()),
            ("method", method.as_str().to_lowercase()),
            ("api_endpoint", parts.collect()),
        ];
        self.requests.get_or_create(&labels).inc();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

fn read_token(token: &Secret) -> Result<SecretString> {
    let token = token.read(|path, cause| Error::NoToken(format!("cannot be read from {path:?} ({cause})")))?;
    if !http::is_token(&token) {
        return Err(Error::NoToken("is empty, or has a space or a control character in it".into()));
    }
    Ok(token)
}

fn interpret(status: StatusCode, body: &[u8], token: &str) -> Result<Reply> {
    let mut reply = if body.is_empty() { Ok(Reply::default()) } else { serde_json::from_slice(body) };
    for problem in reply.iter_mut().flat_map(Reply::problems) {
        problem.message = problem.message.replace(token, "[token]");
    }
    if status.is_success() {
        // The parser's own message would quote the body.
        return reply.map_err(|error| Error::NoAnswer(format!("malformed JSON at column {}", error.column())));
    }
    let problem = reply.ok().and_then(|reply| reply.error);
    let Problem { code, message } = problem.unwrap_or_default();
    Err(match status {
        StatusCode::TOO_MANY_REQUESTS => Error::Refused { code: "rate_limit_exceeded".into(), message },
        _ if status == StatusCode::UNAUTHORIZED || matches!(code.as_str(), "forbidden" | "token_readonly") => {
            Error::BadToken(format!("{status}: {message}"))
        }
        _ if status.is_server_error() || code.is_empty() => {
            Error::NoAnswer(format!("{status} {message}").trim().into())
        }
        _ => Error::Refused { code, message },
    })
}

fn classify(answer: &Result<Reply>) -> Outcome {
    match answer {
        Ok(_) => Outcome::Ok,
        Err(Error::BadToken(_)) => Outcome::Unauthorized,
        Err(Error::NoAnswer(_)) => Outcome::NoAnswer,
        Err(error) if error.has_code("rate_limit_exceeded") => Outcome::RateLimited,
        Err(_) => Outcome::Refused,
    }
}

pub fn required<T>(field: Option<T>) -> Result<T> {
    field.ok_or_else(|| Error::NoAnswer("it lacks the object that was asked for".into()))
}
