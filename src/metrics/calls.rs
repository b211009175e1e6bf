//! Counts and times the calls on the driver's socket.

use std::fmt::{self, Write};
use std::sync::LazyLock;
use std::time::Duration;

use prometheus_client::encoding::{EncodeLabelSet, EncodeLabelValue, LabelValueEncoder};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tonic::Code;

use super::{Durations, Label, durations};

static ENDED: LazyLock<Family<Ending, Counter>> = LazyLock::new(Family::default);
static IN_FLIGHT: LazyLock<Family<[Label; 1], Gauge>> = LazyLock::new(Family::default);
static DURATIONS: LazyLock<Durations> = LazyLock::new(durations);

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Ending {
    method: &'static str,
    code: CodeName,
}

/// Spelt as in the log.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct CodeName(Code);

impl EncodeLabelValue for CodeName {
    fn encode(&self, encoder: &mut LabelValueEncoder) -> fmt::Result {
        write!(encoder, "{:?}", self.0)
    }
}

pub fn began(method: &'static str) {
    IN_FLIGHT.get_or_create(&[("method", method)]).inc();
}

pub fn ended(method: &'static str, code: Code, took: Duration) {
    IN_FLIGHT.get_or_create(&[("method", method)]).dec();
    DURATIONS.get_or_create(&[("method", method)]).observe(took.as_secs_f64());
    ENDED.get_or_create(&Ending { method, code: CodeName(code) }).inc();
}

/// For a call that reached no handler. Its method is any text that the caller chose, and so cannot be a label.
pub fn refused(code: Code) {
    ENDED.get_or_create(&Ending { method: "refused", code: CodeName(code) }).inc();
}

pub fn register(registry: &mut Registry) {
    registry.register("stowage_calls", "Calls that have ended", ENDED.clone());
    registry.register("stowage_calls_in_flight", "Calls that are being answered", IN_FLIGHT.clone());
    registry.register("stowage_call_duration_seconds", "How long calls took", DURATIONS.clone());
}
