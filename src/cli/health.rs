//! The HTTP endpoints that an orchestrator probes.

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::kubernetes::kubelet::Obstacle;
use crate::volume::Volumes;

/// `/healthz` answers while the process does, since a restart would bring back no disk. `/readyz` says why the driver
/// cannot serve, when it cannot.
pub async fn serve(listener: TcpListener, volumes: Arc<dyn Volumes>, kubelet: Option<watch::Receiver<Obstacle>>) {
    let readiness = async move || {
        let unregistered = kubelet.and_then(|obstacle| obstacle.borrow().clone());
        match volumes.check_health().await.err().map(|error| error.to_string()).or(unregistered) {
            Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason + "\n"),
            None => (StatusCode::OK, "ok\n".into()),
        }
    };
    let routes = Router::new().route("/healthz", get("ok\n")).route("/readyz", get(readiness));
    if let Err(error) = axum::serve(listener, routes).await {
        tracing::error!(%error, "no longer answering health checks");
    }
}
