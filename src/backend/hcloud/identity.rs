//! Which server this is, and where.

use std::sync::Arc;
use std::time::Duration;

use backon::Retryable;

use super::Api;
use super::error::{Error, Result};
use super::model::Server;
use crate::http;

const METADATA_TIME: Duration = Duration::from_secs(3);
const METADATA_TRIES: usize = 3;

#[derive(Clone)]
pub struct Identity {
    pub server_id: Option<u64>,
    pub server_name: Option<String>,
    pub location: Option<String>,
    /// A node of a split installation has no token.
    pub api: Option<Arc<Api>>,
    pub metadata_url: String,
}

impl Identity {
    /// The metadata service comes first. It cannot be wrong, as a variable that all nodes inherit can, and it lets a
    /// node start while the API is down.
    pub async fn node_id(&self) -> Result<u64> {
        let id = self.metadata("instance-id").await.and_then(|text| text.parse().map_err(|_| "it is no number".into()));
        match (id, self.server_id) {
            (Ok(id), _) | (_, Some(id)) => Ok(id),
            (Err(cause), None) => {
                let unknown = Error::Unidentified { what: "this server's id", cause, fix: "HCLOUD_SERVER_ID" };
                self.server().await?.map(|server| server.id).ok_or(unknown)
            }
        }
    }

    pub async fn node_location(&self) -> Result<String> {
        match self.location_without_api().await {
            Ok(location) => Ok(location),
            Err(unknown) => self.server().await?.map(|server| server.location.name).ok_or(unknown),
        }
    }

    /// A controller may run anywhere, so the server that the operator named comes before the metadata service.
    pub async fn controller_location(&self) -> Result<String> {
        if self.location.is_none()
            && let Some(server) = self.server().await?
        {
            return Ok(server.location.name);
        }
        self.location_without_api().await
    }

    /// The server that stands for the controller. `None` if it runs elsewhere, and the operator has named none.
    pub async fn own_server(&self) -> Option<u64> {
        match self.server_id {
            Some(id) => Some(id),
            // A controller outside Hetzner waits for this in each call.
            None => tokio::time::timeout(METADATA_TIME, self.metadata("instance-id")).await.ok()?.ok()?.parse().ok(),
        }
    }

    async fn location_without_api(&self) -> Result<String> {
        if let Some(location) = &self.location {
            return Ok(location.clone());
        }
        // A zone is a location and a data centre, as in fsn1-dc14.
        let location = self.metadata("availability-zone").await.and_then(|zone| match zone.split_once('-') {
            Some((name, _)) if !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric()) => {
                Ok(name.to_owned())
            }
            _ => Err("the availability zone is malformed".into()),
        });
        let fix = "HCLOUD_VOLUME_DEFAULT_LOCATION";
        location.map_err(|cause| Error::Unidentified { what: "this server's location", cause, fix })
    }

    async fn server(&self) -> Result<Option<Server>> {
        match (&self.api, self.server_id, &self.server_name) {
            (Some(api), Some(id), _) => api.server(id).await?.map(Some).ok_or(Error::NoServer(id.to_string())),
            // A Kubernetes node need not have its server's name.
            (Some(api), None, Some(name)) => api.server_named(name).await,
            _ => Ok(None),
        }
    }

    async fn metadata(&self, item: &str) -> std::result::Result<String, String> {
        let client = http::client().no_proxy().timeout(METADATA_TIME).build().map_err(http::explain)?;
        let url = format!("{}/{item}", self.metadata_url.trim_end_matches('/'));
        let fetch = || async { client.get(&url).send().await?.error_for_status()?.text().await };

        // If the API can answer instead, retries would only risk failing a liveness probe.
        let has_fallback = self.api.is_some() && (self.server_id.is_some() || self.server_name.is_some());
        let retries = if has_fallback { 0 } else { METADATA_TRIES - 1 };
        let pauses = http::backoff(Duration::from_millis(500), METADATA_TIME).with_max_times(retries);
        fetch.retry(pauses).await.map(|text| text.trim().to_owned()).map_err(http::explain)
    }
}
