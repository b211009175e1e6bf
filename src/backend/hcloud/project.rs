//! Whether the token is for the right project. To any other, every volume and server looks deleted.

use std::sync::Arc;

use super::api::required;
use super::error::{Error, Result};
use super::{Api, Identity};

pub struct Project {
    pub api: Arc<Api>,
    pub identity: Identity,
}

impl Project {
    /// For when something was not found. The project must have `server`, which the caller has named, or the server
    /// that this process runs on. It is asked each time, since the token can be replaced.
    pub async fn confirm(&self, server: Option<u64>) -> Result<()> {
        if let Some(server) = server
            && self.api.server(server).await?.is_some()
        {
            return Ok(());
        }
        if let Some(own) = self.identity.own_server().await {
            let missing = || Error::OtherProject(format!("it does not have server {own}, on which this runs"));
            return self.api.server(own).await?.map(drop).ok_or_else(missing);
        }
        let servers = required(self.api.get("servers", &[("per_page", "1".into())]).await?.servers)?;
        if servers.is_empty() { Err(Error::OtherProject("it has no server".into())) } else { Ok(()) }
    }
}
