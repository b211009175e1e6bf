//! The driver's log, on standard error.

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::settings::{LogFormat, Settings};

pub fn start(settings: &Settings) {
    let level = settings.log_level.or_else(|| settings.backend.log_level()).unwrap_or(Level::INFO);
    // The libraries' debug lines are a flood, and nothing vouches that they hold no secret.
    let filter = Targets::new().with_target("stowage", level).with_default(level.min(Level::INFO));
    let logs = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    let logs = logs.with_max_level(level);
    match settings.log_format {
        LogFormat::Text => logs.finish().with(filter).init(),
        LogFormat::Json => {
            let flat = logs.json().flatten_event(true).with_current_span(false).with_span_list(false);
            flat.finish().with(filter).init();
            std::panic::set_hook(Box::new(|error| tracing::error!(%error, "a thread has panicked")));
        }
    }
}
