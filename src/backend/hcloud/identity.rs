//! Which server this is, and where.

use std::sync::Arc;
use std::time::Duration;

use super::Api;
use super::error::{Error, Result};
use super::model::Server;
use crate::backend::http::{self, Backoff};

const METADATA_TIME: Duration = Duration::from_secs(3);
const METADATA_TRIES: usize = 3;

/// What the operator said comes first, then the API, then the metadata service.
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
    pub async fn server_id(&self) -> Result<u64> {
        if let Some(id) = self.server_id {
            return Ok(id);
        }
        if let Some(server) = self.server().await? {
            return Ok(server.id);
        }
        let id = self.metadata("instance-id").await.and_then(|text| text.parse().map_err(|_| "it is no number".into()));
        id.map_err(|cause| Error::Unidentified { what: "this server's id", cause, fix: "HCLOUD_SERVER_ID" })
    }

    pub async fn location(&self) -> Result<String> {
        if let Some(location) = &self.location {
            return Ok(location.clone());
        }
        if let Some(server) = self.server().await? {
            return Ok(server.location.name);
        }
        // A zone is a location and a data centre, as in fsn1-dc14.
        let location = self.metadata("availability-zone").await.and_then(|zone| match zone.split_once('-') {
            Some((name, _)) if !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric()) => {
                Ok(name.to_owned())
            }
            _ => Err("the availability zone is malformed".into()),
        });
        location.map_err(|cause| Error::Unidentified {
            what: "this server's location",
            cause,
            fix: "HCLOUD_VOLUME_DEFAULT_LOCATION",
        })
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
        let fetch = async || client.get(&url).send().await?.error_for_status()?.text().await;
        let mut backoff = Backoff::new(Duration::from_millis(500), METADATA_TIME);
        for _ in 1..METADATA_TRIES {
            if let Ok(text) = fetch().await {
                return Ok(text.trim().to_owned());
            }
            backoff.wait().await;
        }
        fetch().await.map(|text| text.trim().to_owned()).map_err(http::explain)
    }
}
