//! Runs a job on each object that needs it: one attempt at a time per object, retried with exponential backoff.

use std::collections::HashMap;
use std::fmt::Display;
use std::hash::Hash;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, Stream, StreamExt};
use tokio::sync::{Notify, Semaphore};
use tokio::time::{sleep, timeout};

use super::{Error, Result};

const FIRST_DELAY: Duration = Duration::from_millis(500);
const LONGEST_DELAY: Duration = Duration::from_secs(120);
/// First attempts and retries have this many slots each, so that what keeps failing is never ahead of new work.
const SLOTS: usize = 16;
/// A slower attempt goes on without its slot, so that calls to a dead node do not hold up the rest.
const SLOT_TIME: Duration = Duration::from_millis(250);
/// Ends an attempt that hangs on a dead connection to the API server.
const LONGEST_ATTEMPT: Duration = Duration::from_secs(300);

/// Calls `reconcile` for each key in `triggers` until it succeeds. A key that comes again during an attempt gets
/// another attempt, and one that comes during a backoff cuts it short. A copy that goes on is joined at once.
pub async fn work<K, F>(job: &'static str, triggers: impl Stream<Item = K>, reconcile: impl Fn(K) -> F)
where
    K: Clone + Eq + Hash + Display,
    F: Future<Output = Result<()>>,
{
    let (first_attempts, retries) = (&Semaphore::new(SLOTS), &Semaphore::new(SLOTS));
    let reconcile = &reconcile;
    let retry = |key: K, again: Arc<Notify>| async move {
        let (mut slots, mut delay) = (first_attempts, FIRST_DELAY);
        loop {
            let slot = slots.acquire().await;
            // This attempt sees every change so far.
            again.notified().now_or_never();
            let mut attempt = Box::pin(timeout(LONGEST_ATTEMPT, reconcile(key.clone())));
            let quick = timeout(SLOT_TIME, &mut attempt).await;
            drop(slot);
            let outcome = match quick {
                Ok(outcome) => outcome,
                Err(_) => attempt.await,
            };
            match outcome.unwrap_or_else(|_| Err(Error::unusable("the attempt took too long"))) {
                Ok(()) => return key,
                Err(error) if error.is_still_copying() => continue,
                Err(error) if error.is_conflict() => tracing::debug!(job, object = %key, %error, "retrying"),
                Err(error) => tracing::warn!(job, object = %key, %error, retry_in = ?delay, "failed"),
            }
            sleep(FIRST_DELAY).await;
            let _ = timeout(delay - FIRST_DELAY, again.notified()).await;
            (slots, delay) = (retries, LONGEST_DELAY.min(delay * 2));
        }
    };

    let mut triggers = pin!(triggers.fuse());
    let mut active: HashMap<K, Arc<Notify>> = HashMap::new();
    let mut running = FuturesUnordered::new();
    loop {
        let key = tokio::select! {
            Some(key) = triggers.next() => key,
            Some(key) = running.next() => match active.remove(&key) {
                Some(again) if again.notified().now_or_never().is_some() => key,
                _ => continue,
            },
            else => return,
        };
        match active.get(&key) {
            Some(again) => again.notify_one(),
            None => running.push(retry(key.clone(), active.entry(key).or_default().clone())),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use futures_util::stream;

    use super::*;

    #[tokio::test]
    async fn attempts_that_hang_do_not_hold_up_other_keys() {
        let (last, reached) = (2 * SLOTS, Notify::new());
        let jobs = work("test", stream::iter(0..=last), |key| {
            if key == last {
                reached.notify_one();
            }
            std::future::pending()
        });
        tokio::select! {
            () = jobs => unreachable!("no attempt ends"),
            waited = timeout(LONGEST_ATTEMPT / 5, reached.notified()) => assert!(waited.is_ok()),
        }
    }

    #[tokio::test]
    async fn a_key_is_retried_until_it_succeeds() {
        let attempts = Cell::new(0);
        let fail_once =
            |_| async { if attempts.replace(attempts.get() + 1) == 0 { Err(Error::unusable("no")) } else { Ok(()) } };
        work("test", stream::iter(["key"]), fail_once).await;
        assert_eq!(attempts.get(), 2);
    }

    #[tokio::test]
    async fn triggers_during_an_attempt_give_one_more_attempt_after_it() {
        let (started, steps) = (Notify::new(), RefCell::new(Vec::new()));
        let later = stream::once(started.notified()).flat_map(|()| stream::iter(["key"; 3]));
        work("test", stream::iter(["key"]).chain(later), |_| async {
            steps.borrow_mut().push("start");
            started.notify_one();
            sleep(Duration::from_millis(50)).await;
            steps.borrow_mut().push("end");
            Ok(())
        })
        .await;
        assert_eq!(*steps.borrow(), ["start", "end", "start", "end"]);
    }
}
