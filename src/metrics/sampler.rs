//! Measures something that may be slow or never answer, without holding up a scrape.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, oneshot, watch};
use tokio::time::{Instant, timeout_at};

const LONGEST_REST: Duration = Duration::from_secs(300);

/// One measurement runs at a time, however many scrapes ask, and it goes on after they have stopped waiting.
pub struct Sampler<T> {
    /// When the next measurement may start. It is locked while one runs.
    due: Arc<Mutex<Instant>>,
    last: watch::Sender<Option<Arc<T>>>,
    rest: u32,
}

impl<T: Send + Sync + 'static> Sampler<T> {
    /// After a measurement that succeeds, none starts for `rest` times as long as it took.
    pub fn resting(rest: u32) -> Self {
        Self { due: Arc::new(Instant::now().into()), last: watch::Sender::new(None), rest }
    }

    /// `None` unless a measurement succeeds by the deadline.
    pub async fn current(
        &self,
        deadline: Instant,
        measure: impl Future<Output = Option<T>> + Send + 'static,
    ) -> Option<Arc<T>> {
        if let Ok(mut due) = self.due.clone().try_lock_owned()
            && *due <= Instant::now()
        {
            let (last, rest, started) = (self.last.clone(), self.rest, Instant::now());
            tokio::spawn(async move {
                let found = measure.await;
                if found.is_some() {
                    *due = Instant::now() + LONGEST_REST.min(started.elapsed() * rest);
                }
                last.send_replace(found.map(Arc::new));
                drop(due);
            });
        }
        drop(timeout_at(deadline, self.due.lock()).await.ok()?);
        self.last.borrow().clone()
    }

    /// Like [`Self::current`], but returns the previous measurement if the new one is late.
    pub async fn latest(
        &self,
        deadline: Instant,
        measure: impl Future<Output = Option<T>> + Send + 'static,
    ) -> Option<Arc<T>> {
        self.current(deadline, measure).await.or_else(|| self.last.borrow().clone())
    }
}

/// Runs `work` outside the runtime's threads, because a shutdown would wait for those.
pub async fn on_own_thread<T: Send + 'static>(work: impl FnOnce() -> Option<T> + Send + 'static) -> Option<T> {
    let (sender, receiver) = oneshot::channel();
    std::thread::Builder::new().spawn(move || drop(sender.send(work()))).ok()?;
    receiver.await.ok()?
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use super::*;

    fn soon() -> Instant {
        Instant::now() + Duration::from_millis(5)
    }

    fn never() -> Instant {
        Instant::now() + LONGEST_REST
    }

    #[tokio::test]
    async fn a_late_measurement_is_not_waited_for_and_not_started_twice() {
        let (reading, (finish, finished)) = (Sampler::resting(0), oneshot::channel());
        assert_eq!(reading.current(never(), ready(Some(1))).await, Some(1.into()));

        assert_eq!(reading.current(soon(), async { finished.await.ok() }).await, None);
        assert_eq!(reading.latest(soon(), ready(Some(3))).await, Some(1.into()));

        finish.send(2).unwrap();
        assert_eq!(reading.current(never(), ready(Some(3))).await, Some(2.into()));
        assert_eq!(reading.latest(never(), ready(None)).await, None);
    }

    #[tokio::test]
    async fn only_a_measurement_that_succeeds_is_followed_by_a_rest() {
        let reading = Sampler::resting(u32::MAX);
        let slowly = async |found| {
            tokio::time::sleep_until(soon()).await;
            found
        };
        assert_eq!(reading.current(never(), slowly(None)).await, None);
        assert_eq!(reading.current(never(), slowly(Some(1))).await, Some(1.into()));
        assert_eq!(reading.current(never(), ready(Some(2))).await, Some(1.into()));
    }
}
