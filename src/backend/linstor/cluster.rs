//! What the controller's operations share.

use std::sync::Arc;
use std::time::Duration;

use backon::BackoffBuilder;
use serde_json::json;
use tokio::sync::RwLock;
use tokio::time::Instant;

use super::model::{KIB, VolumeDefinition};
use super::{Address, Api, DEFINITIONS, Error, LabellingFlags, RemoteAccess};
use crate::http::backoff;
use crate::volume::{Result, Size};

/// A satellite reports an unmount, or a new device, a moment after the fact.
pub const STATE_LAG: Duration = Duration::from_secs(3);
/// How long one call waits for a snapshot or a clone. A retry goes on waiting.
pub const COPY_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a node waits for LINSTOR where it can do without.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Cluster {
    pub api: Arc<Api>,
    pub labelling: LabellingFlags,
    /// The default for a class without `allowRemoteVolumeAccess`.
    pub remote_access: RemoteAccess,
    /// Locked for reading from finding a resource group until joining it, and for writing to delete one.
    pub groups: RwLock<()>,
}

impl Cluster {
    /// Grows a volume on all its replicas. It also resumes a resize that an earlier call left unfinished.
    pub async fn resize(&self, address: &Address, volume: &VolumeDefinition, size: Size) -> Result<()> {
        if size == volume.size() && !volume.is_resizing() {
            return Ok(());
        }
        let Address { resource, number } = address;
        let path = [DEFINITIONS, resource, "volume-definitions", &number.to_string()];
        self.api.put(&path, json!({ "size_kib": size.0 / KIB })).await?;
        let definition = self.api.definition(resource).await?;
        if definition.as_ref().and_then(|found| found.volume(*number)).is_some_and(VolumeDefinition::is_resizing) {
            return Err(Error::StillRunning(format!("resizing {resource}, which needs all its satellites")).into());
        }
        Ok(())
    }
}

pub async fn ask_briefly<T, E: From<Error>>(
    question: impl Future<Output = std::result::Result<T, E>>,
) -> std::result::Result<T, E> {
    let outage = |_| Error::NoAnswer(format!("none within {} s", BRIEF_TIMEOUT.as_secs()));
    tokio::time::timeout(BRIEF_TIMEOUT, question).await.map_err(outage)?
}

/// Calls `look` until `is_settled` accepts the result or `timeout` is up, and returns the last result.
pub async fn poll<T, F: Future<Output = super::error::Result<T>>>(
    timeout: Duration,
    look: impl Fn() -> F,
    is_settled: impl Fn(&T) -> bool,
) -> Result<T> {
    let deadline = Instant::now() + timeout;
    let mut pauses = backoff(Duration::from_millis(50), Duration::from_secs(1)).build();
    loop {
        let seen = look().await?;
        if is_settled(&seen) || Instant::now() >= deadline {
            return Ok(seen);
        }
        tokio::time::sleep(pauses.next().unwrap_or_default()).await;
    }
}
