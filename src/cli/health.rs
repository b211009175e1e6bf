//! The HTTP endpoints that an orchestrator probes and a monitor scrapes.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::http::StatusCode;
use axum::routing::get;
use futures_util::stream;
use prometheus_client::encoding::{prometheus_text, text};
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

use crate::admin::Admin;
use crate::metrics::Exporter;
use crate::volume::check_health;

/// `/healthz` answers while the process does, since a restart would bring back no disk. `/readyz` says why the driver
/// cannot serve, when it cannot.
pub async fn serve(listener: TcpListener, admin: Arc<Admin>, backends_own: Arc<Registry>) {
    let (exporter, probed) = (Arc::new(Exporter::new(admin.clone(), backends_own)), admin.clone());
    let readiness = async move || match obstacle(&probed).await {
        Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason + "\n"),
        None => (StatusCode::OK, "ok\n".into()),
    };
    let metrics = async move || {
        let parts = exporter.scrape(async { obstacle(&admin).await.is_none() }).await;
        let body = Body::from_stream(stream::iter(parts.map(Ok::<_, Infallible>)));
        ([("content-type", prometheus_text::CONTENT_TYPE)], body)
    };
    let routes = Router::new().route("/healthz", get("ok\n")).route("/readyz", get(readiness));
    if let Err(error) = axum::serve(listener, routes.route("/metrics", get(metrics))).await {
        tracing::error!(%error, "no longer answering health checks");
    }
}

async fn obstacle(admin: &Admin) -> Option<String> {
    let unregistered = admin.registration.as_ref().and_then(|obstacle| obstacle.borrow().clone());
    check_health(admin.volumes.as_deref()).await.err().map(|error| error.to_string()).or(unregistered)
}

/// The endpoint of Hetzner's own driver. A port that is taken, as when a controller and a node share the host's
/// network, costs these metrics and no more.
pub async fn serve_upstream_metrics(address: SocketAddr, registry: Arc<Registry>) {
    let metrics = async move || {
        let mut body = String::new();
        let content_type = [("content-type", "application/openmetrics-text; version=1.0.0; charset=utf-8")];
        text::encode(&mut body, &registry).map(|()| (content_type, body)).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    let serve =
        async { axum::serve(TcpListener::bind(address).await?, Router::new().route("/metrics", get(metrics))).await };
    if let Err(error) = serve.await {
        tracing::error!(%address, %error, "cannot serve metrics");
    }
}
