//! Whether the token is for the right project. To any other, every volume and server looks deleted.

use std::sync::Arc;

use tokio::sync::OnceCell;

use super::api::required;
use super::error::{Error, Result};
use super::{Api, Identity};

pub struct Project {
    api: Arc<Api>,
    identity: Identity,
    own_server: OnceCell<u64>,
}

impl Project {
    pub fn new(api: Arc<Api>, identity: Identity) -> Self {
        Self { api, identity, own_server: OnceCell::new() }
    }

    /// For when something was not found. The project must have `server`, which the caller has named, or the server
    /// that this process runs on. It is asked each time, since the token can be replaced.
    pub async fn confirm(&self, server: Option<u64>) -> Result<()> {
        if let Some(server) = server
            && self.api.server(server).await?.is_some()
        {
            return Ok(());
        }
        if let Ok(&own) = self.own_server.get_or_try_init(async || self.identity.own_server().await.ok_or(())).await {
            let missing = || Error::OtherProject(format!("it does not have server {own}, on which this runs"));
            return self.api.server(own).await?.map(drop).ok_or_else(missing);
        }
        let servers = required(self.api.get("servers", &[("per_page", "1".into())]).await?.servers)?;
        if servers.is_empty() { Err(Error::OtherProject("it has no server".into())) } else { Ok(()) }
    }
}
