//! Serialises the operations on one subject, and keeps a caller that hangs up from cutting one short.

use std::collections::HashMap;
use std::sync::{Arc, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use super::{Error, Result};

/// How long an operation waits for the one before it.
pub const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// A mutex that stays usable after a thread has panicked while holding it.
#[derive(Default)]
pub struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

type Queue = tokio::sync::Mutex<()>;
pub type Guard = tokio::sync::OwnedMutexGuard<()>;

/// A lock for each subject. Callers get it in order of arrival, so a slow call cannot undo a later one, and a call that
/// is dropped while it waits has done nothing.
#[derive(Default)]
pub struct KeyedLock(Mutex<HashMap<String, Weak<Queue>>>);

impl KeyedLock {
    pub async fn lock(&self, subject: impl ToString) -> Result<Guard> {
        let subject = subject.to_string();
        let waiting = self.queue(&subject).lock_owned();
        tokio::time::timeout(LOCK_TIMEOUT, waiting).await.map_err(|_| Error::Busy(subject))
    }

    pub fn try_lock(&self, subject: impl ToString) -> Option<Guard> {
        self.queue(&subject.to_string()).try_lock_owned().ok()
    }

    /// Like [`uninterrupted`], for work that does not block.
    pub async fn run_to_end<T: Send + 'static>(
        &self,
        subject: impl ToString,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let guard = self.lock(subject).await?;
        let task = tokio::spawn(async move {
            let _guard = guard;
            work.await
        });
        task.await?
    }

    fn queue(&self, subject: &str) -> Arc<Queue> {
        let mut locks = self.0.lock();
        locks.retain(|_, queue| queue.strong_count() > 0);
        locks.get(subject).and_then(Weak::upgrade).unwrap_or_else(|| {
            let queue = Arc::default();
            locks.insert(subject.to_owned(), Arc::downgrade(&queue));
            queue
        })
    }
}

/// Runs blocking work to its end, holding `guards` until then, even if this future is dropped.
pub async fn uninterrupted<T: Send + 'static>(
    guards: impl Send + 'static,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let task = tokio::task::spawn_blocking(move || {
        let _guards = guards;
        work()
    });
    task.await?
}
