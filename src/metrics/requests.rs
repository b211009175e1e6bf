//! Counts and times the requests to Hetzner's API or to LINSTOR.

use std::sync::{LazyLock, OnceLock};
use std::time::Instant;

use http::Method;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::{Durations, Label, durations};

static ENDED: LazyLock<Family<[Label; 2], Counter>> = LazyLock::new(Family::default);
static DURATIONS: LazyLock<Durations> = LazyLock::new(durations);
static RATE_LIMIT: OnceLock<Gauge> = OnceLock::new();

/// A status code would say less: LINSTOR answers "already exists" with a 500.
#[derive(Clone, Copy)]
pub enum Outcome {
    Ok,
    /// The backend's own "no", which includes "not found".
    Refused,
    Unauthorized,
    RateLimited,
    NoAnswer,
}

impl Outcome {
    fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Refused => "refused",
            Self::Unauthorized => "unauthorized",
            Self::RateLimited => "rate_limited",
            Self::NoAnswer => "no_answer",
        }
    }
}

/// One request on its way. If it is dropped before it has ended, it counts as unanswered.
pub struct Sent {
    method: &'static str,
    started: Instant,
    outcome: Outcome,
}

impl Sent {
    pub fn now(method: &Method) -> Self {
        let known =
            ["get", "post", "put", "delete"].into_iter().find(|name| method.as_str().eq_ignore_ascii_case(name));
        Self { method: known.unwrap_or("other"), started: Instant::now(), outcome: Outcome::NoAnswer }
    }

    pub fn end(mut self, outcome: Outcome) {
        self.outcome = outcome;
    }
}

impl Drop for Sent {
    fn drop(&mut self) {
        let method = ("method", self.method);
        DURATIONS.get_or_create(&[method]).observe(self.started.elapsed().as_secs_f64());
        ENDED.get_or_create(&[method, ("outcome", self.outcome.name())]).inc();
    }
}

pub fn note_hcloud_rate_limit(requests: i64) {
    RATE_LIMIT.get_or_init(Gauge::default).set(requests);
}

pub fn register(registry: &mut Registry) {
    registry.register("stowage_backend_requests", "Requests to the backend's API", ENDED.clone());
    registry.register("stowage_backend_request_duration_seconds", "How long those requests took", DURATIONS.clone());
    if let Some(limit) = RATE_LIMIT.get() {
        let help = "Requests that the project has when none is spent";
        registry.register("stowage_hcloud_rate_limit", help, limit.clone());
    }
}
