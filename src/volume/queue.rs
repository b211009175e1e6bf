//! Makes operations on one thing take turns, and keeps a caller that hangs up from cutting one short.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use super::{Error, Result};

/// How long an operation waits for the one before it.
pub const PATIENCE: Duration = Duration::from_secs(10);

type Queue = tokio::sync::Mutex<()>;
pub type Turn = tokio::sync::OwnedMutexGuard<()>;

/// A queue for each subject. Turns come in the order of arrival, so a slow call cannot undo a later one, and a call
/// that is dropped while it waits has done nothing.
#[derive(Default)]
pub struct Queues(Mutex<HashMap<String, Weak<Queue>>>);

impl Queues {
    pub async fn turn(&self, subject: impl ToString) -> Result<Turn> {
        let subject = subject.to_string();
        let waiting = self.queue(&subject).lock_owned();
        tokio::time::timeout(PATIENCE, waiting).await.map_err(|_| Error::Busy(subject))
    }

    pub fn turn_if_free(&self, subject: impl ToString) -> Option<Turn> {
        self.queue(&subject.to_string()).try_lock_owned().ok()
    }

    /// Like [`uninterrupted`], for work that does not block.
    pub async fn run_to_end<T: Send + 'static>(
        &self,
        subject: impl ToString,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let turn = self.turn(subject).await?;
        let task = tokio::spawn(async move {
            let _turn = turn;
            work.await
        });
        task.await?
    }

    fn queue(&self, subject: &str) -> Arc<Queue> {
        let mut queues = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        queues.retain(|_, queue| queue.strong_count() > 0);
        queues.get(subject).and_then(Weak::upgrade).unwrap_or_else(|| {
            let queue = Arc::default();
            queues.insert(subject.to_owned(), Arc::downgrade(&queue));
            queue
        })
    }
}

/// Runs blocking work to its end, holding `turns` until then, even if this future is dropped.
pub async fn uninterrupted<T: Send + 'static>(
    turns: impl Send + 'static,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let task = tokio::task::spawn_blocking(move || {
        let _turns = turns;
        work()
    });
    task.await?
}
