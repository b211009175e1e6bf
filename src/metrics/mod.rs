//! Prometheus metrics. `docs/monitoring.md` lists them, and their names and labels are a promise.
//!
//! [`calls`] and [`requests`] are counters that any layer may feed. The [`Exporter`] sits above all layers: it adds
//! what it finds in the pool and among the peers at each scrape.

pub mod calls;
mod exporter;
mod peers;
mod pool;
mod reading;
pub mod requests;
mod text;

pub use exporter::Exporter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;

/// In seconds: from a call that only reads a record, to the copy of a large volume.
const BUCKETS: [f64; 10] = [0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, 600.0];

type Label = (&'static str, &'static str);
type Durations = Family<[Label; 1], Histogram>;

fn durations() -> Durations {
    Family::new_with_constructor(|| Histogram::new(BUCKETS))
}
