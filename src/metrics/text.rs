//! Writes metrics in Prometheus' text format.

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

pub type Labels = Vec<(&'static str, String)>;

/// Gives every series the label `driver`, so that rules and dashboards need not know how it is scraped.
pub fn registry(driver: &str) -> Registry {
    Registry::with_labels([("driver".into(), driver.to_owned().into())].into_iter())
}

/// Adds gauges that were measured just now. With no samples, it adds nothing.
pub fn add_gauges(registry: &mut Registry, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, u64)>) {
    let family = Family::<Labels, Gauge>::default();
    for (labels, value) in samples {
        family.get_or_create(&labels).set(value.try_into().unwrap_or(i64::MAX));
    }
    registry.register(name, help, family);
}

pub fn encode(registry: &Registry) -> String {
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = prometheus_text::encode(&mut text, registry);
    text
}

/// Joins parts of one metric that were encoded separately, of which only the first may have `# HELP` and `# TYPE`.
pub fn with_one_heading(parts: impl Iterator<Item = String>) -> impl Iterator<Item = String> {
    let samples = |part: String| part.split_inclusive('\n').filter(|line| !line.starts_with('#')).collect();
    parts.filter(|part| !part.is_empty()).enumerate().map(move |(index, part)| match index {
        0 => part,
        _ => samples(part),
    })
}
