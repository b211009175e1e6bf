//! A bound on calls into a filesystem that may never answer.

use std::sync::{Arc, Mutex, PoisonError, Weak, mpsc};
use std::time::Duration;

use super::{Context, Result};

/// A syscall cannot be cancelled, so work that overruns is abandoned on its thread. Until that thread returns, no
/// more work is started, which keeps stuck threads from piling up.
#[derive(Default)]
pub struct Watchdog {
    abandoned: Mutex<Weak<()>>,
}

impl Watchdog {
    /// `None` when the work, or earlier work, did not finish in time.
    pub fn run<T: Send + 'static>(
        &self,
        patience: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Option<T>> {
        let abandoned = || self.abandoned.lock().unwrap_or_else(PoisonError::into_inner);
        if abandoned().strong_count() > 0 {
            return Ok(None);
        }
        let running = Arc::new(());
        let witness = Arc::downgrade(&running);
        let (sender, receiver) = mpsc::channel();
        let task = move || {
            let _running = running;
            let _ = sender.send(work());
        };
        std::thread::Builder::new().spawn(task).doing(|| "start a thread".into())?;
        let result = receiver.recv_timeout(patience).ok();
        if result.is_none() {
            *abandoned() = witness;
        }
        Ok(result)
    }
}
