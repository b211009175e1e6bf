//! A bound on calls into a filesystem that may never answer.

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use super::{Context, Result};

/// Sends work to a thread, which ends when this is dropped.
type Worker = Sender<Box<dyn FnOnce() + Send>>;

/// A syscall cannot be cancelled, so work that overruns is abandoned on its thread. Until that thread returns, no
/// more work is started, which keeps stuck threads from piling up.
#[derive(Default)]
pub struct Watchdog(Mutex<State>);

#[derive(Default)]
struct State {
    abandoned: Weak<()>,
    /// Starting a thread takes longer than most work does.
    spare: Option<Worker>,
}

impl Watchdog {
    /// `None` when the work, or earlier work, did not finish in time.
    pub fn run<T: Send + 'static>(
        &self,
        timeout: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Option<T>> {
        if self.state().abandoned.strong_count() > 0 {
            return Ok(None);
        }
        let spare = self.state().spare.take();
        let worker = spare.map_or_else(start_worker, Ok)?;
        let running = Arc::new(());
        let alive = Arc::downgrade(&running);
        let (sender, receiver) = mpsc::channel();
        let _ = worker.send(Box::new(move || {
            let _running = running;
            let _ = sender.send(work());
        }));
        let result = receiver.recv_timeout(timeout).ok();
        match result {
            Some(_) => self.state().spare = Some(worker),
            None => self.state().abandoned = alive,
        }
        Ok(result)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn start_worker() -> Result<Worker> {
    let (worker, jobs): (Worker, _) = mpsc::channel();
    std::thread::Builder::new().spawn(|| jobs.into_iter().for_each(|job| job())).doing(|| "start a thread".into())?;
    Ok(worker)
}
