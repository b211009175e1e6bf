//! Proof that a server cannot write: Hetzner shows it off or deleted, and the volume is detached from it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::{Cloud, error, server_number};
use crate::volume::{
    ControllerBackend, Error, Fence, FenceStatus, HeldDisks, Holder, NodeId, Release, Result, VolumeId,
};

/// One answer, or one failure, serves all of a server's volumes for this long. A project has 3,600 requests an hour.
const CACHE_TIME: Duration = Duration::from_secs(10);

/// This fence reports no suspects, since polling for them would spend requests while all is well.
pub struct PowerFence {
    cloud: Arc<Cloud>,
    answers: Mutex<HashMap<u64, (Instant, error::Result<FenceStatus>)>>,
}

impl PowerFence {
    pub fn new(cloud: Arc<Cloud>) -> Self {
        Self { cloud, answers: Mutex::default() }
    }

    async fn look_at(&self, server: u64) -> error::Result<FenceStatus> {
        let Some(found) = self.cloud.operations.api.server(server).await? else {
            self.cloud.operations.confirm_project(None).await?;
            return Ok(FenceStatus::Lost(format!("Hetzner no longer has server {server}")));
        };
        let evidence = format!("Hetzner shows server {server} as {}", found.status);
        Ok(match found.status.as_str() {
            "off" => FenceStatus::Lost(evidence),
            "unknown" => FenceStatus::Unprovable(evidence),
            _ => FenceStatus::Present(evidence),
        })
    }
}

#[async_trait]
impl Fence for PowerFence {
    async fn status(&self, _: &VolumeId, node: &NodeId) -> Result<FenceStatus> {
        let server = server_number(node)?;
        let mut answers = self.answers.lock().await;
        answers.retain(|_, (given, _)| given.elapsed() < CACHE_TIME);
        if let Some((_, answer)) = answers.get(&server) {
            return Ok(answer.clone()?);
        }
        let answer = self.look_at(server).await;
        answers.insert(server, (Instant::now(), answer.clone()));
        Ok(answer?)
    }

    async fn cut_off(&self, id: &VolumeId, node: &NodeId) -> Result<()> {
        let server = server_number(node)?;
        let in_use = || Error::InUse { id: id.clone(), place: format!("on server {server}") };
        if !matches!(self.look_at(server).await?, FenceStatus::Lost(_)) {
            self.answers.lock().await.remove(&server);
            return Err(in_use());
        }
        match self.cloud.detach(id.clone(), Some(node.clone())).await {
            Err(Error::Exported { .. }) => {
                self.cloud.release(Holder::Export, id.clone(), node.clone(), Release::Detach).await?;
            }
            outcome => outcome?,
        }
        if self.cloud.get(id.clone()).await?.attached_to.contains(node) { Err(in_use()) } else { Ok(()) }
    }
}
