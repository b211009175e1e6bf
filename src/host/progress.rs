//! How far a long copy or removal has come, and the means to stop it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::io::Errno;

/// A copy counts bytes, and a removal counts files.
#[derive(Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
    is_cancelled: AtomicBool,
    deadline: Option<Instant>,
}

impl Progress {
    /// For work that cancels itself after this long.
    pub fn for_at_most(time: Duration) -> Self {
        Self { deadline: Some(Instant::now() + time), ..Self::default() }
    }

    /// Begins a pass over this much. Zero means that the amount is not known.
    pub fn begin(&self, total: u64) {
        self.done.store(0, Relaxed);
        self.total.store(total, Relaxed);
    }

    /// Fails with `ECANCELED` once the work is no longer wanted.
    pub fn advance(&self, amount: u64) -> io::Result<()> {
        self.done.fetch_add(amount, Relaxed);
        if self.is_cancelled() { Err(Errno::CANCELED.into()) } else { Ok(()) }
    }

    /// For work that another process does, and counts.
    pub fn set(&self, done: u64, total: u64) {
        self.done.store(done, Relaxed);
        self.total.store(total, Relaxed);
    }

    /// For work that is wanted only for as long as a future waits for it.
    pub fn cancel_on_drop(self: &Arc<Self>) -> impl Drop + use<> {
        struct Wanted(Arc<Progress>);
        impl Drop for Wanted {
            fn drop(&mut self) {
                self.0.cancel();
            }
        }
        Wanted(self.clone())
    }

    pub fn done_and_total(&self) -> (u64, u64) {
        (self.done.load(Relaxed), self.total.load(Relaxed))
    }

    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed) || self.deadline.is_some_and(|deadline| Instant::now() > deadline)
    }
}
