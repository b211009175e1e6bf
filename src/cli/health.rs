//! The HTTP endpoints that an orchestrator probes and a monitor scrapes.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::kubernetes::kubelet::Obstacle;
use crate::volume::{Volumes, check_health};

/// `/healthz` answers while the process does, since a restart would bring back no disk. `/readyz` says why the driver
/// cannot serve, when it cannot.
pub async fn serve(
    listener: TcpListener,
    volumes: Option<Arc<dyn Volumes>>,
    kubelet: Option<watch::Receiver<Obstacle>>,
) {
    let readiness = async move || {
        let unregistered = kubelet.and_then(|obstacle| obstacle.borrow().clone());
        match check_health(volumes.as_deref()).await.err().map(|error| error.to_string()).or(unregistered) {
            Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason + "\n"),
            None => (StatusCode::OK, "ok\n".into()),
        }
    };
    let routes = Router::new().route("/healthz", get("ok\n")).route("/readyz", get(readiness));
    if let Err(error) = axum::serve(listener, routes).await {
        tracing::error!(%error, "no longer answering health checks");
    }
}

/// A port that is taken, as when a controller and a node share the host's network, costs the metrics and no more.
pub async fn serve_metrics(address: SocketAddr, registry: Registry) {
    let registry = Arc::new(registry);
    let metrics = async move || {
        let mut text = String::new();
        let content_type = [("content-type", "application/openmetrics-text; version=1.0.0; charset=utf-8")];
        encode(&mut text, &registry).map(|()| (content_type, text)).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    let serve =
        async { axum::serve(TcpListener::bind(address).await?, Router::new().route("/metrics", get(metrics))).await };
    if let Err(error) = serve.await {
        tracing::error!(%address, %error, "cannot serve metrics");
    }
}
