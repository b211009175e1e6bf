//! Counts and times the calls on the driver's socket.

use std::sync::LazyLock;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tonic::Code;

use super::text::Labels;
use super::{Durations, Label, durations};

static ENDED: LazyLock<Family<Labels, Counter>> = LazyLock::new(Family::default);
static IN_FLIGHT: LazyLock<Family<[Label; 1], Gauge>> = LazyLock::new(Family::default);
static DURATIONS: LazyLock<Durations> = LazyLock::new(durations);

pub fn began(method: &'static str) {
    IN_FLIGHT.get_or_create(&[("method", method)]).inc();
}

pub fn ended(method: &'static str, code: Code, took: Duration) {
    IN_FLIGHT.get_or_create(&[("method", method)]).dec();
    DURATIONS.get_or_create(&[("method", method)]).observe(took.as_secs_f64());
    count(method, code);
}

/// Counts a call that reached no handler. The caller chose its method freely, so that cannot be a label.
pub fn refused(code: Code) {
    count("refused", code);
}

/// The code is spelt as in the log.
fn count(method: &str, code: Code) {
    ENDED.get_or_create(&vec![("method", method.into()), ("code", format!("{code:?}"))]).inc();
}

pub fn register(registry: &mut Registry) {
    registry.register("stowage_calls", "Calls that have ended", ENDED.clone());
    registry.register("stowage_calls_in_flight", "Calls that are being answered", IN_FLIGHT.clone());
    registry.register("stowage_call_duration_seconds", "How long calls took", DURATIONS.clone());
}
