//! The connection to the API server.

use std::error::Error;
use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use kube::client::ConfigExt;
use kube::{Client, Config};
use tower::{BoxError, ServiceBuilder};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const ANSWER_TIME: Duration = Duration::from_secs(30);
const SILENCE: Duration = Duration::from_secs(4);

/// A client that hands every refusal to its caller. The usual one repeats a request for minutes while the answer is
/// "too many requests", which is also how a disruption budget refuses.
pub async fn without_retries() -> Result<Client, Box<dyn Error>> {
    let mut config = Config::infer().await?;
    (config.default_retry, config.read_timeout) = (false, Some(ANSWER_TIME));
    Ok(config.try_into()?)
}

/// A client that notices within seconds when its API server has died with a node. The usual one waits five minutes on
/// such a watch, and for ever on a request.
pub async fn with_keepalive() -> Result<Client, Box<dyn Error>> {
    let config = Config::infer().await?;
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(Some(SILENCE));
    tcp.set_keepalive(Some(PROBE_INTERVAL));
    tcp.set_keepalive_interval(Some(PROBE_INTERVAL));
    tcp.set_tcp_user_timeout(Some(SILENCE));
    let connector = config.rustls_https_connector_with_connector(tcp)?;
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build(connector));
    Ok(Client::new(service, config.default_namespace))
}
