//! Prometheus metrics. `docs/monitoring.md` lists them, and their names and labels must not change.
//!
//! [`calls`] and [`requests`] are counters that any layer may feed. A backend adds what it measures at each scrape.

pub mod calls;
pub mod requests;
mod sampler;
pub mod text;

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
pub use sampler::{Sampler, on_own_thread};

/// In seconds: from a call that only reads a record, to the copy of a large volume.
const BUCKETS: [f64; 10] = [0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, 600.0];

type Label = (&'static str, &'static str);
type Durations = Family<[Label; 1], Histogram>;

fn durations() -> Durations {
    Family::new_with_constructor(|| Histogram::new(BUCKETS))
}

/// The text of a scrape, in parts that are encoded as they are sent.
pub type Parts = Box<dyn Iterator<Item = String> + Send>;

#[async_trait::async_trait]
pub trait Metrics: Send + Sync {
    /// Leaves out what cannot be measured by the deadline.
    async fn collect(&self, deadline: tokio::time::Instant) -> Parts;
}
