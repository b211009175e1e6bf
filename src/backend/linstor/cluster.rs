//! What the controller's operations share.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::RwLock;
use tokio::time::Instant;

use super::{Api, Labelling, RemoteAccess};
use crate::backend::http::Backoff;
use crate::volume::Result;

/// A satellite reports an unmount, or a new device, a moment after the fact.
pub const STATE_LAG: Duration = Duration::from_secs(3);
/// How long one call waits for a snapshot or a clone. A retry goes on waiting.
pub const COPY_PATIENCE: Duration = Duration::from_secs(60);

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
    patience: Duration,
    look: impl Fn() -> F,
    is_settled: impl Fn(&T) -> bool,
) -> Result<T> {
    let deadline = Instant::now() + patience;
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
    loop {
        let seen = look().await?;
        if is_settled(&seen) || Instant::now() >= deadline {
            return Ok(seen);
        }
        backoff.wait().await;
    }
}
