//! The HTTP endpoints that an orchestrator probes and a monitor scrapes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::get;
use futures_util::future::OptionFuture;
use futures_util::stream;
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::admin::{Admin, DriverInfo};
use crate::kubernetes::access;
use crate::kubernetes::kubelet::Obstacle;
use crate::metrics::text::{self, add_gauges};
use crate::metrics::{calls, requests};

/// How long a scrape waits, in all. Prometheus gives up after 10 seconds, and would then learn nothing.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Health {
    pub admin: Arc<Admin>,
    pub registration: Option<watch::Receiver<Option<Obstacle>>>,
}

impl Health {
    /// `/healthz` answers while the process does, since a restart would bring back no disk.
    pub async fn serve(self, listener: TcpListener) {
        let routes = Router::new().route("/healthz", get("ok\n")).route("/readyz", get(readiness));
        if let Err(error) = axum::serve(listener, routes.route("/metrics", get(scrape)).with_state(self)).await {
            tracing::error!(%error, "no longer answering health checks");
        }
    }

    async fn why_not_ready(&self) -> Option<String> {
        let unregistered = self.registration.as_ref().and_then(|it| it.borrow().as_ref().map(Obstacle::to_string));
        self.admin
            .backend
            .check_health()
            .await
            .err()
            .map(|error| error.to_string())
            .or(unregistered)
            .or_else(access::obstacle)
    }
}

async fn readiness(State(health): State<Health>) -> (StatusCode, String) {
    match health.why_not_ready().await {
        Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason + "\n"),
        None => (StatusCode::OK, "ok\n".into()),
    }
}

/// A driver that cannot tell in time whether it is ready counts as not ready.
async fn scrape(State(health): State<Health>) -> impl IntoResponse {
    let deadline = Instant::now() + SCRAPE_TIMEOUT;
    let of_backend = OptionFuture::from(health.admin.backend.metrics.as_ref().map(|it| it.collect(deadline)));
    let (problem, of_backend) = tokio::join!(timeout_at(deadline, health.why_not_ready()), of_backend);

    let DriverInfo { version, driver, backend, node, .. } = &health.admin.info;
    let mut registry = text::registry(driver);
    let node = ("node", node.as_ref().map(|node| node.label().to_string()).unwrap_or_default());
    let build = vec![node.clone(), ("backend", backend.to_string()), ("version", version.clone())];
    add_gauges(&mut registry, "stowage_build_info", "The release that is running", [(build, 1)]);
    let is_ready = problem == Ok(None);
    add_gauges(&mut registry, "stowage_ready", "Whether the driver can serve", [(vec![node], is_ready.into())]);
    calls::register(&mut registry);
    requests::register(&mut registry);
    let parts = [text::encode(&registry)]
        .into_iter()
        .chain(health.admin.backups.metrics())
        .chain(of_backend.into_iter().flatten());
    ([("content-type", CONTENT_TYPE)], Body::from_stream(stream::iter(parts.map(Ok::<_, Infallible>))))
}
