//! The metrics of Hetzner's own driver, under its names and at its endpoint.

use std::net::SocketAddr;
use std::sync::Arc;

use async_trait::async_trait;
use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use prometheus_client::encoding;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::time::Instant;

use crate::metrics::{Metrics, Parts, text};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(Clone)]
pub struct ApiMetrics(pub Arc<Registry>);

#[async_trait]
impl Metrics for ApiMetrics {
    async fn collect(&self, _: Instant) -> Parts {
        Box::new([text::encode(&self.0)].into_iter())
    }
}

impl ApiMetrics {
    /// The port may be taken, as when a controller and a node share the host's network. That costs only these metrics.
    pub async fn serve(self, address: SocketAddr) {
        let metrics = async move || {
            let mut body = String::new();
            encoding::text::encode(&mut body, &self.0).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
            Ok::<_, StatusCode>(([("content-type", OPEN_METRICS)], body))
        };
        let routes = Router::new().route("/metrics", get(metrics));
        if let Err(error) = async { axum::serve(TcpListener::bind(address).await?, routes).await }.await {
            tracing::error!(%address, %error, "cannot serve metrics");
        }
    }
}
