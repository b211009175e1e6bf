//! Keeps a filesystem that never answers from hanging a check.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use crate::host::Watchdog;
use crate::volume::{self, uninterrupted};

#[derive(Debug, thiserror::Error)]
pub enum TimeoutError {
    #[error("there was no answer within {0} s; look for a hung disk or file server in the kernel log")]
    Late(u64),
    #[error(transparent)]
    Failed(#[from] volume::Error),
}

/// Each kind of work has its own, so that repeated checkups leave at most one thread stuck on it.
pub struct Timeout {
    seconds: u64,
    watchdog: LazyLock<Arc<Watchdog>>,
}

impl Timeout {
    pub const fn of_seconds(seconds: u64) -> Self {
        Self { seconds, watchdog: LazyLock::new(Arc::default) }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> volume::Result<T> + Send + 'static,
    ) -> Result<T, TimeoutError> {
        let (watchdog, timeout) = (self.watchdog.clone(), Duration::from_secs(self.seconds));
        let outcome = uninterrupted((), move || Ok(watchdog.run(timeout, work)?)).await?;
        Ok(outcome.ok_or(TimeoutError::Late(self.seconds))??)
    }
}
