//! What the controller's operations share.

use std::sync::Arc;
use std::time::Duration;

use backon::BackoffBuilder;
use tokio::sync::RwLock;
use tokio::time::Instant;

use super::{Api, Labelling, RemoteAccess};
use crate::backend::http::backoff;
use crate::volume::Result;

/// A satellite reports an unmount, or a new device, a moment after the fact.
pub const STATE_LAG: Duration = Duration::from_secs(3);
/// How long one call waits for a snapshot or a clone. A retry goes on waiting.
pub const COPY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Settings {
    pub labelling: Labelling,
    /// For a class without `allowRemoteVolumeAccess`.
    pub remote_access: RemoteAccess,
}

pub struct Cluster {
    pub api: Arc<Api>,
    pub settings: Settings,
    /// Read between finding a group and joining it, and written to delete one.
    pub groups: RwLock<()>,
}

/// Looks until `is_settled` likes what it sees or `patience` is up, and returns the last sight.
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
